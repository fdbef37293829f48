"""Sorts torch's functions by what they need of a tensor that is divided into rows."""

import enum
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor


class Needs(enum.Enum):
    FACTS = enum.auto()
    """The function reads no values, as with `shape` and `numel`."""
    ROWS = enum.auto()
    """Each element of its result comes from the same element of its arguments."""
    LISTS_OF_ROWS = enum.auto()
    PARTIAL_RESULTS = enum.auto()
    """Applied to every rank's own result, it gives the whole tensor's, as `max` does."""
    WHOLE = enum.auto()


_FACTS = {
    *("size", "dim", "ndimension", "numel", "nelement", "stride", "storage_offset", "dim_order"),
    *("element_size", "get_device", "result_type", "has_names", "is_same_size", "is_contiguous"),
    *("is_floating_point", "is_complex", "is_signed", "is_conj", "is_neg", "is_inference"),
    *("is_pinned", "is_shared", "_is_view", "_is_zerotensor", "_use_count", "retain_grad"),
    *("__len__", "__hash__", "__dir__"),
}
_PROPERTIES_WITH_VALUES = {"data", "grad", "T", "mT", "H", "mH", "real", "imag"}
CASTS = {
    *("to", "type", "type_as", "cpu", "cuda", "pin_memory", "contiguous", "resolve_neg"),
    *("float", "double", "half", "bfloat16", "bool", "int", "long", "resolve_conj"),
}
BLANKS = {"zeros_like", "ones_like", "empty_like", "full_like"}
"""These functions read no values, so their results are never in an autograd graph."""
HARMLESS_ALONE = {*CASTS, *BLANKS, "clone", "zero_", "_foreach_zero_"}
"""One rank may call these by itself, since no other rank's rows need to follow."""
_UNTAGGED = {
    *("clone", "copy", "zero", "fill", "clip", "square", "isfinite", "multiply", "divide"),
    *("subtract", "absolute", "negative", "truediv", "invert", "and", "or", "xor"),
}
_REDUCTIONS = {
    *("norm", "linalg_vector_norm", "sum", "mean", "max", "min", "amax", "amin", "any", "all"),
}
_FUSED_OPTIMIZERS = {"_fused_adam_", "_fused_adamw_", "_fused_sgd_", "_fused_adagrad_"}
AUTOCAST_PRODUCTS = frozenset(
    {
        *(getattr(torch, f"conv{kind}{n}d") for kind in ("", "_transpose") for n in (1, 2, 3)),
        *(getattr(owner, name) for owner in (torch, Tensor) for name in ("matmul", "mm", "bmm")),
        *(getattr(owner, name) for owner in (torch, Tensor) for name in ("addmm", "baddbmm")),
        *(Tensor.__matmul__, Tensor.__rmatmul__, torch.einsum, torch.nn.functional.linear),
        torch.nn.functional.multi_head_attention_forward,
    }
)
"""Autocast rounds the operands of these functions to 16 bits."""
VIEWS = {
    *("t", "get T", "get mT", "transpose", "permute", "view", "reshape", "flatten", "expand"),
    *("squeeze", "unsqueeze", "chunk", "split", "unbind", "narrow", "select", "__getitem__"),
    *("contiguous", "data_ptr", "untyped_storage", "record_stream"),
}


@functools.cache
def name_of(function: Any) -> str:
    """Returns "get shape" or "set data" for the two sides of a property."""
    name = getattr(function, "__name__", "")
    if name in ("__get__", "__set__", "__delete__"):
        return f"{name.strip('_')} {getattr(function.__self__, '__name__', '')}"
    return name.partition(".")[0]  # an operator's name ends with its overload's


@functools.cache
def needs(function: Any) -> Needs:
    name = name_of(function)
    if attribute := name.partition(" ")[2]:
        is_ours = attribute in _PROPERTIES_WITH_VALUES or name == "set requires_grad"
        return Needs.WHOLE if is_ours else Needs.FACTS
    if name in _FACTS:
        return Needs.FACTS
    if name in _REDUCTIONS:
        return Needs.PARTIAL_RESULTS
    if name in _FUSED_OPTIMIZERS:
        return Needs.LISTS_OF_ROWS
    if name.startswith("_foreach_"):
        is_elementwise = _is_elementwise(name.removeprefix("_foreach_"))
        return Needs.LISTS_OF_ROWS if is_elementwise else Needs.WHOLE
    return Needs.ROWS if name in CASTS | BLANKS or _is_elementwise(name) else Needs.WHOLE


def _is_elementwise(name: str) -> bool:
    plain = name.strip("_")
    # Python's operators also come as __radd__ and __iadd__.
    spellings = [plain, plain[1:]] if name.startswith(("__r", "__i")) else [plain]
    for spelling in spellings:
        packet = getattr(torch.ops.aten, spelling, None) if spelling.isidentifier() else None
        overloads = packet.overloads() if hasattr(packet, "overloads") else ()  # type: ignore[union-attr]
        tags = {tag for overload in overloads for tag in getattr(packet, overload).tags}
        is_random = torch.Tag.nondeterministic_seeded in tags
        if spelling in _UNTAGGED or (torch.Tag.pointwise in tags and not is_random):
            return True
    return False


def is_in_place(name: str) -> bool:
    if name.endswith("__"):
        return name.startswith("__i") and name != "__invert__"
    return name.endswith("_")


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)


def mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    """Returns a function's arguments with `change` applied to each tensor among them."""
    if isinstance(value, Tensor):
        return change(value)
    if type(value) in (list, tuple):
        return type(value)([mapped(item, change) for item in value])
    if type(value) is dict:
        return {key: mapped(item, change) for key, item in value.items()}
    return value
