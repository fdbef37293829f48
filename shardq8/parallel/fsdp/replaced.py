"""Keeps a parameter usable after another object has taken its place in the model."""

import copy
from typing import Any

from torch import Tensor, nn

from shardq8._compat import fsdp_private, torch_private
from shardq8.parallel.fsdp import functions
from shardq8.parallel.fsdp.tensors import ORIGINAL, owner_of


class Replaced(nn.Parameter):
    """A parameter that has been taken out of the model. It acts as the sharded one."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_lookup(func, args):
            return True
        args, kwargs = functions.mapped((args, kwargs or {}), successor)
        return func(*args, **kwargs)

    @property
    def grad(self) -> Tensor | None:
        return successor(self).grad

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        successor(self).grad = value

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(successor(self), name)

    def __hash__(self) -> int:
        return id(vars(self)[ORIGINAL])

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(successor(self))

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(successor(self), memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return successor(self).__reduce_ex__(protocol)


class Expired(Replaced):
    """A stand-in after its forward pass. The backward pass may still need its own values."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not torch_private.in_backward():
            return super().__torch_function__(func, types, args, kwargs)
        with fsdp_private.without_overrides():
            args, kwargs = functions.mapped((args, kwargs or {}), _own_values)
        return func(*args, **kwargs)


def _own_values(tensor: Tensor) -> Tensor:
    return tensor.as_subclass(Tensor) if isinstance(tensor, Expired) else tensor


def successor(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, Replaced):
        return tensor
    if (owner := owner_of(tensor)) is None:
        raise RuntimeError("This parameter belonged to a stage 3 model that no longer exists.")
    return owner.param


def is_lookup(function: Any, args: Any) -> bool:
    """Whether a dict or a set is comparing two objects for one parameter, which hash alike."""
    if functions.name_of(function) not in ("eq", "__eq__") or len(args) != 2:
        return False
    first, second = args
    if first is second or not (isinstance(first, Tensor) and isinstance(second, Tensor)):
        return False
    return owner_of(first) is owner_of(second) is not None
