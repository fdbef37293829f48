"""Tensors whose values stay in their file until something uses them.

`shardq8.load` makes such parameters in a model on the meta device. Stage 3 then reads only this
rank's rows of each. Any other use reads the whole tensor, which from then on is an ordinary one.
"""

import math
from traceback import walk_stack
from typing import Any

import torch
from torch import Tensor, nn

from shardq8._compat import torch_private
from shardq8._on_disk import Copy, OnDisk, copy_all

_SAVED = "_shardq8_saved"
_ACCESSORS = {"__get__", "__set__"}
_ATTRIBUTES_WITH_VALUES = {"data", "T", "mT", "H", "mH", "real", "imag"}
_METHODS_WITHOUT_VALUES = {
    *("dim", "ndimension", "size", "numel", "nelement", "__len__", "element_size", "get_device"),
    *("is_floating_point", "is_complex", "is_inference", "requires_grad_"),
    "_has_compatible_shallow_copy_type",  # which Module.to asks
}
_CASTS = {"to", "cpu", "double", "float", "half", "bfloat16"}


class Unread(Tensor):
    """Acts as the saved tensor would on the CPU."""

    # Set-up asks for these many times, and `__torch_function__` takes ten times as long.
    device, layout = torch.device("cpu"), torch.strided
    is_cpu, is_meta, is_nested = True, False, False
    shape = property(lambda self: vars(self)[_SAVED].shape)

    def dim(self) -> int:
        return len(self.shape)

    def numel(self) -> int:
        return self.shape.numel()

    @classmethod
    def of(cls, saved: OnDisk, dtype: torch.dtype) -> Any:
        with torch.inference_mode(False):
            # Code that gets past `__torch_function__` then shows in the first loss.
            blank = torch.full(
                (), math.nan if dtype.is_floating_point else 0, dtype=dtype, device="cpu"
            )
            unread = blank.expand(saved.shape).detach().as_subclass(cls)
        vars(unread)[_SAVED] = saved
        return unread

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        is_fact = name in _ACCESSORS and func.__self__.__name__ not in _ATTRIBUTES_WITH_VALUES
        if is_fact or name in _METHODS_WITHOUT_VALUES:
            return nn.Parameter.__torch_function__(func, types, args, kwargs or {})
        return _use(name, func, args, kwargs or {})

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self.of(vars(self)[_SAVED], self.dtype).requires_grad_(self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        read_all(self)
        return self.__reduce_ex__(protocol)


class UnreadParameter(Unread, nn.Parameter):
    """Acts as the saved parameter would on the CPU."""


def saved_behind(tensor: Tensor) -> OnDisk | None:
    return vars(tensor)[_SAVED] if isinstance(tensor, Unread) else None


def forget_file(tensor: Unread) -> None:
    """Makes it an ordinary tensor, whose `data` the caller must set."""
    del vars(tensor)[_SAVED]
    tensor.__class__ = nn.Parameter if isinstance(tensor, nn.Parameter) else Tensor  # type: ignore[assignment]


def read_all(tensors: Any) -> None:
    """Reads an unread tensor, or those in a list, and passes over anything else."""
    if isinstance(tensors, list | tuple):
        for each in tensors:
            read_all(each)
    elif isinstance(tensors, Unread):
        with torch.inference_mode(False):
            values = torch.empty(tensors.shape, dtype=tensors.dtype, device="cpu")
            copy_all([Copy(values, vars(tensors)[_SAVED])], targets_are_new=True)
            forget_file(tensors)
            tensors.data = values


@torch_private.eager
def _use(name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if name == "__set__" and func.__self__.__name__ == "data":
        return _assign(func, *args)
    if name == "empty_like" and _is_in_to_empty():
        raise RuntimeError(
            "to_empty() would drop the weights that shardq8.load gave this model. Leave it out, "
            "or call to() instead."
        )
    if name == "copy_" and args[0] is args[1]:
        return args[0]
    if name in _CASTS and (cast := _cast(func, args, kwargs)) is not None:
        return cast
    read_all([*args, *kwargs.values()])
    return func(*args, **kwargs)


def _is_in_to_empty() -> bool:
    return any(frame.f_code is nn.Module.to_empty.__code__ for frame, _ in walk_stack(None))


def _assign(set_data: Any, tensor: Unread, values: Tensor) -> None:
    if values is not tensor:
        nn.Parameter.__torch_function__(set_data, (), (tensor, values))
        if (saved := saved_behind(values)) is None:
            forget_file(tensor)
        else:
            vars(tensor)[_SAVED] = saved


def _cast(cast: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """Casts without reading, as for `model.bfloat16()`, if that gives the same values later."""
    tensor, *options = args
    if kwargs.keys() - {"dtype", "device"} or any(isinstance(each, Tensor) for each in options):
        return None
    result = cast(torch.empty(0, dtype=tensor.dtype, device="cpu"), *options, **kwargs)
    if result.is_cpu and result.dtype == tensor.dtype:
        return tensor
    saved = vars(tensor)[_SAVED]
    is_exact = torch.promote_types(saved.dtype, tensor.dtype) == tensor.dtype
    is_recorded = tensor.requires_grad and torch.is_grad_enabled()
    return (
        Unread.of(saved, result.dtype) if result.is_cpu and is_exact and not is_recorded else None
    )
