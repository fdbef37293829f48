"""Handles the functions that act on a sharded tensor as an object: `data`, `grad` and hooks.

A handler that returns NotImplemented leaves its function to operations.py.
"""

import functools
from collections.abc import Callable
from typing import Any, NoReturn, cast

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge
from torch.distributed.tensor import DTensor

from shardq8._compat import fsdp_private
from shardq8.parallel import functions
from shardq8.parallel.fsdp import wholes
from shardq8.parallel.fsdp.rows import RowSplit
from shardq8.parallel.fsdp.tensors import (
    IS_WEIGHT,
    USE_GATHERED,
    Offloaded,
    Sharded,
    class_on,
    owner_of,
    successor,
)

_TORCHS_DATA: Any = Tensor.data


def rows_of(like: Sharded, value: Any, attribute: str) -> tuple[Tensor, bool]:
    """Returns this rank's rows of an assigned value, and whether they are a view of a whole."""
    split, shape = RowSplit.of(like), fsdp_private.shape_of(like)
    value = successor(value)
    if not isinstance(value, Tensor) or value.shape != shape:
        raise RuntimeError(
            f"At stage 3, `{attribute}` must stay a tensor of shape {list(shape)}. To resize a "
            "layer, assign it a new nn.Parameter, or resize it before sharding."
        )
    if wholes.is_rank_local(value) and attribute == "data":
        wholes.refuse_rank_local_write()
    value = value.detach()
    if isinstance(value, Sharded) and split.divides_like(RowSplit.of(value)):
        return fsdp_private.rows_in(value), False
    whole = value.full_tensor() if isinstance(value, DTensor) else wholes.plain(value[:])
    return split.own_rows(whole), True


def _set_data(sharded: Sharded, value: Any) -> Any:
    """Gives the tensor other memory, as torch does, so an earlier `p.data` keeps its values."""
    if value is sharded:  # as from a `Module.to` that changes nothing
        return None
    owner = owner_of(sharded)
    if owner is not None and owner.stand_in is not None:
        return NotImplemented
    rows, is_view = rows_of(sharded, value, "data")
    if rows is not fsdp_private.rows_in(sharded):
        # A cast comes from `Module.to`, which one rank may call by itself.
        if (value.dtype, value.device) == (sharded.dtype, sharded.device):
            RowSplit.of(sharded).itinerary.note_computation()
        device = value.device
        with fsdp_private.bookkeeping():
            if owner is None:
                cls = class_on(device, RowSplit.of(sharded))
                rows = rows.to("cpu" if cls is Offloaded else device, copy=is_view)
                fsdp_private.replace_rows(sharded, rows, cls)
            else:
                owner.move_to(rows, is_view, device)
                if is_view:
                    owner.note_copy_of(rows)
    return None


def _set_grad(sharded: Sharded, value: Any) -> None:
    owner = owner_of(sharded)
    if owner is not None and owner.backward.is_running and owner.replace_shown_grad(value):
        return
    if value is not None:
        rows, is_view = rows_of(sharded, value, "grad")
        with fsdp_private.bookkeeping():
            if is_view or not isinstance(value, Sharded):
                value = sharded.with_rows(rows.clone(memory_format=torch.contiguous_format))
    fsdp_private.store_grad(sharded, value)


def _require_grad(sharded: Sharded, requires_grad: bool = True) -> Sharded:
    with fsdp_private.without_overrides():
        has_changed = sharded.requires_grad != requires_grad
        sharded.requires_grad = requires_grad
    if has_changed and (owner := owner_of(sharded)) is not None:
        owner.after_freezing_or_thawing()
    return sharded


def _register_hook(sharded: Sharded, hook: Callable[..., Any], after_accumulating: bool) -> Any:
    if (owner := owner_of(sharded)) is None or not sharded.requires_grad:
        raise RuntimeError("Only a parameter that requires a gradient takes a gradient hook.")
    return owner.add_hook(hook, after_accumulating)


def _is_gathered(sharded: Sharded) -> bool:
    return (owner := owner_of(sharded)) is not None and owner.stand_in is not None


def _refuse_memory(sharded: Sharded, *_: Any, **__: Any) -> Any:
    return NotImplemented if _is_gathered(sharded) else _no_memory()


def _no_memory(*_: Any) -> NoReturn:
    raise RuntimeError(
        "At stage 3 a weight has its whole memory only in the forward pass of its own block, and "
        f"this code needs that memory. {USE_GATHERED} If it is an optimizer's code, use stage=2."
    )


class ShardedAddress:
    """Stands for `data_ptr()`, which libraries compare to find tied weights. It is no number."""

    def __init__(self, sharded: Sharded) -> None:
        self._rows = fsdp_private.rows_in(sharded)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ShardedAddress) and other._rows is self._rows

    def __hash__(self) -> int:
        return id(self._rows)

    __index__ = __add__ = __radd__ = __sub__ = __mod__ = __and__ = __lt__ = __gt__ = _no_memory


def _address(sharded: Sharded) -> Any:
    return NotImplemented if _is_gathered(sharded) else ShardedAddress(sharded)


def differentiate(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Runs `backward` or `grad` with each sharded parameter replaced by its edge in the graph."""

    def edge(tensor: Tensor) -> Any:
        tensor = successor(tensor)
        if not isinstance(tensor, Sharded):
            return wholes.plain(tensor)
        if (owner := owner_of(tensor)) is None or not tensor.requires_grad:
            raise RuntimeError("One of the differentiated tensors does not require grad.")
        return GradientEdge(owner.accumulator, 0)

    if function is torch.autograd.grad and kwargs.get("materialize_grads"):
        grads = differentiate(function, args, kwargs | {"materialize_grads": False})
        return tuple(
            each.new_zeros(each.shape) if grad is None else grad
            for each, grad in zip(args[1], grads, strict=True)
        )
    args, kwargs = functions.mapped((args, kwargs), edge)
    return function(*args, **kwargs)


HANDLERS: dict[str, Callable[..., Any]] = {
    "set data": _set_data,
    "get grad": lambda sharded: sharded.grad,
    "set grad": _set_grad,
    "delete grad": lambda sharded: _set_grad(sharded, None),
    "set requires_grad": _require_grad,
    "requires_grad_": _require_grad,
    "detach_": lambda sharded: _require_grad(sharded, False),
    "register_hook": lambda sharded, hook: _register_hook(sharded, hook, False),
    "register_post_accumulate_grad_hook": lambda sharded, hook: _register_hook(sharded, hook, True),
    "_has_compatible_shallow_copy_type": lambda *_: True,
    "record_stream": lambda sharded, stream: fsdp_private.rows_in(sharded).record_stream(stream),
    "__format__": lambda sharded, spec: format(sharded, spec),
    "data_ptr": _address,
    **dict.fromkeys(("untyped_storage", "storage", "set_", "resize_"), _refuse_memory),
}


class _Data(property):
    __name__ = "data"  # by which `__torch_function__` knows it


def _set_plain_data(tensor: Tensor, value: Any) -> None:
    value = successor(value)
    if isinstance(value, Sharded) and not isinstance(successor(tensor), Sharded):
        if IS_WEIGHT in vars(fsdp_private.rows_in(value)):
            raise RuntimeError(
                "At stage 3 a plain tensor cannot share the memory of a sharded weight, and so "
                "would not follow it. To take a copy, assign `weight.data.clone()`."
            )
        value = wholes.plain(cast(Sharded, value.detach()).full_tensor())
    _TORCHS_DATA.__set__(tensor, value)


@functools.cache
def guard_plain_tensors() -> None:
    """Lets a plain tensor take a sharded one as its `data`.

    torch's setter asks only the plain side whether it overrides anything. It would take the sharded
    tensor's empty storage for real, and the next use would crash the process.
    """
    Tensor.data = _Data(_TORCHS_DATA.__get__, _set_plain_data)  # type: ignore[assignment]
