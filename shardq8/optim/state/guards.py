"""Tensors and keys that raise where user code would mistake our state for torch.optim's."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from shardq8._compat import torch_private
from shardq8.codecs.dynamic import code_book

ADVICE = "To read or change it, use `with shardq8.moments(optimizer, param) as state:`."
_PYTHONS = {"__get__", "__len__", "__repr__"}
_FACTS = {"dim", "element_size", "is_complex", "is_floating_point", "nelement", "numel", "size"}
_MEMORY = {"contiguous", "data_ptr", "is_contiguous", "pin_memory", "untyped_storage"}
_COPIES = {"clone", "copy_", "cpu", "cuda", "detach", "equal", "to", "zero_", "zeros_like"}


class Guarded(Tensor):
    """A view of a stored tensor that refuses some operations."""

    reason: ClassVar[str]
    in_loop = False
    rows: int | None = None
    """The parameter's first dimension, if no tensor of the state has the parameter's shape."""

    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        shape = unguarded(self).shape
        if self.rows is None:
            return shape
        return torch.Size([_Length(length, self.rows) for length in shape])

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def is_floating_point(self) -> bool:
        """Raises in a loop over the state, which would skip the codes but change the scales."""
        if self.in_loop and not self.dtype.is_floating_point:
            raise RuntimeError(f"shardq8 keeps these moments as integer codes. {ADVICE}")
        return self.dtype.is_floating_point

    @classmethod
    def allows(cls, name: str, is_first: bool) -> bool:
        raise NotImplementedError

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, first = getattr(func, "__name__", ""), args[0] if args else None
        is_first = isinstance(first[0] if type(first) is list and first else first, cls)
        if not cls.allows(name, is_first):
            raise RuntimeError(f"{cls.reason}, so {name} would be wrong. {ADVICE}")
        return super().__torch_function__(func, types, args, kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return unguarded(self).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: object) -> Tensor:
        return unguarded(self).clone()


class _Length(int):
    """A flat tensor's length, which raises if code looks for a moment by its parameter's shape."""

    _rows: int

    def __new__(cls, length: int, rows: int) -> "_Length":
        new = super().__new__(cls, length)
        new._rows = rows
        return new

    def __eq__(self, other: object) -> bool:
        if type(other) is int and other == self._rows != int(self):
            raise RuntimeError(f"shardq8 keeps no moment in its parameter's shape. {ADVICE}")
        return int(self) == other

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = int.__hash__

    def __reduce__(self) -> Any:
        return int, (int(self),)


class Key(str):
    """A key from a loop over the state, which raises if compared with an encoded moment's name."""

    _hidden: Sequence[str]

    def __new__(cls, key: str, hidden: Sequence[str]) -> "Key":
        """`hidden` are torch's names for what is stored under others."""
        new = super().__new__(cls, key)
        new._hidden = hidden
        return new

    def __eq__(self, other: object) -> bool:
        if type(other) is str and other in self._hidden:
            raise encoded_error(other)
        return isinstance(other, str) and super().__eq__(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__

    def __reduce__(self) -> Any:
        return str, (str(self),)


def encoded_error(name: str) -> RuntimeError:
    return RuntimeError(f"shardq8 keeps {name!r} in another form. {ADVICE}")


def unguarded(value: Any) -> Any:
    if isinstance(value, Key):
        return str(value)
    return value.as_subclass(Tensor) if isinstance(value, Guarded) else value


class OwnPart(Guarded):
    """One rank's shard of an fp32 moment, stored under torch's name for the whole."""

    reason = "This tensor holds only a flat part of the parameter's state"

    @classmethod
    def allows(cls, name: str, is_first: bool) -> bool:
        return name in _PYTHONS | _FACTS | _MEMORY | _COPIES


class Encoded(Guarded):
    """Codes or scales, as a loop over the state gets them. What it computes from them is plain."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.is_floating_point and args:
            return args[0].is_floating_point()
        return torch_private.disabled_torch_function(func, types, args, kwargs or {})


class OffsetCodes(Guarded):
    """The dynamic codec's signed codes, of which 0 stands for the most negative value."""

    reason = "These are 8-bit codes, in which 0 does not stand for zero"

    @classmethod
    def allows(cls, name: str, is_first: bool) -> bool:
        is_in_place = name.endswith("_") and not name.endswith("__")
        writes = is_in_place or name in ("__setitem__", "__imul__", "__iand__")
        return not (writes and is_first) or name == "copy_"

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        zero = int(code_book(True).abs().argmin())
        if func is Tensor.zero_:
            unguarded(args[0]).fill_(zero)
            return args[0]
        if func is Tensor.mul_ and getattr(args[1], "dtype", None) == torch.bool:  # as in pruning
            unguarded(args[0]).masked_fill_(~args[1], zero)
            return args[0]
        result = super().__torch_function__(func, types, args, kwargs)
        sources = [unguarded(each) for each in args if isinstance(each, cls)]
        if isinstance(result, cls) and not any(_share_memory(result, each) for each in sources):
            return unguarded(result)
        return result


def _share_memory(one: Tensor, other: Tensor) -> bool:
    return unguarded(one).untyped_storage().data_ptr() == other.untyped_storage().data_ptr()
