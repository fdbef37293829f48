"""What the optimizers refuse, and how they say so."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from shardq8._compat import torch_private
from shardq8.kernels.interface import NATIVE_DTYPES, is_plain
from shardq8.optim.shard import Shard


def check_dtype(dtype: torch.dtype, label: str) -> None:
    if dtype not in NATIVE_DTYPES:
        raise TypeError(
            f"shardq8 steps float32, bfloat16 and float16, but {label} is {dtype}. "
            "Cast it, or give it to a torch.optim optimizer."
        )


def check_matrix(param: Tensor, label: str) -> None:
    if param.dim() != 2:
        raise ValueError(
            f"Muon only supports 2D parameters, and {label} is {param.dim()}D. Give it to AdamW."
        )


def check_tensors(shard: Shard, weight: Tensor, grad: Tensor) -> None:
    """For the local weight and gradient, as a kernel will get them."""
    label = shard.label
    shard.placement.check(shard.param, label)
    _check_weight(weight, label)
    check_grad(grad, label)
    if grad.shape != (shape := shard.placement.grad_shape(shard.param)):
        raise RuntimeError(
            f"{label} has shape {list(shape)}, but its gradient has shape {list(grad.shape)}."
        )
    check_dtype(grad.dtype, f"the gradient of {label}")
    if grad.device != weight.device:
        raise RuntimeError(f"{label} and its gradient are on different devices.")


def _check_weight(weight: Tensor, label: str) -> None:
    """Kernels write through raw pointers, so the memory must be plain and the parameter's own."""
    check_dtype(weight.dtype, label)
    if not is_plain(weight) or weight.is_neg() or torch_private.is_unwritten_zero(weight):
        raise TypeError(
            f"shardq8 steps dense tensors with memory of their own, but {label} is a "
            f"{type(weight).__name__} with layout {weight.layout} on {weight.device}."
        )
    if weight.numel() and weight.untyped_storage().nbytes() < _extent(weight):
        raise RuntimeError(f"The storage of {label} has been freed or cut short.")
    reach = 1
    for stride, size in sorted(zip(weight.stride(), weight.shape, strict=True)):
        if size > 1 and stride < reach and weight.numel():
            raise ValueError(f"Elements of {label} may share memory. Clone it first.")
        reach += (size - 1) * stride


def check_grad(grad: Tensor, label: str) -> None:
    if grad.layout != torch.strided:
        raise RuntimeError(
            f"shardq8 does not support sparse gradients, and {label} has one. "
            "Use sparse=False, or give it to torch.optim.SparseAdam."
        )
    if not is_plain(grad) or grad.is_neg():
        raise TypeError(
            f"The gradient of {label} is a {type(grad).__name__}, not a plain tensor. If the model "
            "is sharded, pass this optimizer to shardq8.shard too."
        )


def check_disjoint(shards: Sequence[Shard]) -> None:
    """Two threads, or two ranks, must never update the same memory."""
    dense = [(w, shard) for shard in shards if (w := shard.placement.local(shard.param)).numel()]
    dense.sort(key=lambda pair: (str(pair[0].device), pair[0].data_ptr()))
    for (first, one), (second, other) in itertools.pairwise(dense):
        gap = second.data_ptr() - first.data_ptr()
        # Strided tensors may interleave without touching, so for those only the start counts.
        end = first.nbytes if first.is_contiguous() else 1
        if first.device == second.device and gap < end:
            raise ValueError(
                f"{one.label} and {other.label} share memory. To tie weights, assign the "
                "same Parameter to both modules."
            )


def check_capture(group: Mapping[str, Any]) -> None:
    if not group.get("capturable"):
        raise RuntimeError("To capture step() in a CUDA graph, pass capturable=True.")
    for name, value in group.items():
        parts = value if isinstance(value, list | tuple) else [value]
        if name not in ("params", "lr") and any(isinstance(part, Tensor) for part in parts):
            raise RuntimeError(
                f"A CUDA graph would not follow a tensor {name}. Only lr can be one."
            )


def _extent(tensor: Tensor) -> int:
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return (int(tensor.storage_offset()) + last + 1) * tensor.itemsize
