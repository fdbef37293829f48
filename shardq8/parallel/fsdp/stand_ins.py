"""The whole weights that a module holds during its unit's forward pass."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardq8._compat import fsdp_private, torch_private
from shardq8.parallel import functions
from shardq8.parallel.fsdp import wholes
from shardq8.parallel.fsdp.tensors import ORIGINAL, is_lookup, owner_of, successor

# In those versions a compiled graph calls `__torch_function__` again, with autocast off.
_GRAPHS_DISPATCH_AGAIN = torch.__version__ < "2.13"


class StandIn(nn.Parameter):
    """A whole weight that computes as a plain tensor, with the parameter's hooks and gradient."""

    @property
    def data(self) -> Tensor:
        owner_of(self).is_exposed = True
        return Tensor.data.__get__(self)  # type: ignore[attr-defined]

    @data.setter
    def data(self, value: Tensor) -> None:
        _assign(self, value)

    @property
    def grad(self) -> Tensor | None:
        return owner_of(self).param.grad

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        owner_of(self).param.grad = value

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "requires_grad":
            self.requires_grad_(value)
        else:
            super().__setattr__(name, value)

    def requires_grad_(self, requires_grad: bool = True) -> Any:
        owner_of(self).param.requires_grad_(requires_grad)
        return self

    def register_hook(self, hook: Callable[..., Any]) -> Any:
        return owner_of(self).param.register_hook(hook)

    def register_post_accumulate_grad_hook(self, hook: Callable[..., Any]) -> Any:
        return owner_of(self).param.register_post_accumulate_grad_hook(hook)

    def full_tensor(self, **_: Any) -> Tensor:
        return self.clone()

    def __hash__(self) -> int:
        return id(vars(self)[ORIGINAL])

    def __eq__(self, other: object) -> Any:
        return is_lookup(Tensor.eq, (self, other)) or super().__eq__(other)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return nn.Parameter(self.detach().clone(), self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return nn.Parameter(self.detach(), self.requires_grad).__reduce_ex__(protocol)


class NarrowStandIn(StandIn):
    """A weight gathered in autocast's dtype, for the uses in which autocast would round it anyway.

    Any other use gets the exact weight, which is then gathered in its own dtype from there on.
    """

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _GRAPHS_DISPATCH_AGAIN and torch.compiler.is_compiling():
            return _use_exact(func, args, kwargs or {})
        if func in functions.AUTOCAST_PRODUCTS and _is_autocast_on() and len(types) == 1:
            with fsdp_private.without_overrides():
                return func(*args, **kwargs or {})
        return _use_narrow(func, args, kwargs or {})

    @property
    def data(self) -> Tensor:
        return _exact(self).data

    @data.setter
    def data(self, value: Tensor) -> None:
        _exact(self).data = value


def _is_autocast_on() -> bool:
    return torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu")


@torch_private.eager
def _use_narrow(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    name, is_on = functions.name_of(function), _is_autocast_on()
    is_fact = functions.needs(function) is functions.Needs.FACTS
    if is_fact and (is_on or name != "get dtype"):
        with fsdp_private.without_overrides():
            return function(*args, **kwargs)
    takes_dtype_alone = name.startswith("new_") or (
        name in ("to", "type_as") and not isinstance(args[0], NarrowStandIn)
    )
    will_do = (
        name in functions.VIEWS or function in functions.AUTOCAST_PRODUCTS or takes_dtype_alone
    )
    args, kwargs = functions.mapped((args, kwargs), _rounded if is_on and will_do else _exact)
    return function(*args, **kwargs)


@torch_private.eager
def _use_exact(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    args, kwargs = functions.mapped((args, kwargs), _exact)
    return function(*args, **kwargs)


def _rounded(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, NarrowStandIn):
        return tensor
    with fsdp_private.without_overrides():
        return tensor.as_subclass(Tensor)


@torch_private.eager
def _exact(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, NarrowStandIn):
        return tensor
    owner = owner_of(tensor)
    return owner.unit.call.widen(owner) if owner.stand_in is tensor else owner.stand_in


@torch_private.eager
def _assign(stand_in: Tensor, value: Tensor) -> None:
    owner, value = owner_of(stand_in), successor(value).detach()
    value = value.full_tensor() if isinstance(value, DTensor) else wholes.plain(value[...])
    if value.shape != stand_in.shape:
        raise RuntimeError(
            f"At stage 3, {owner.name} must keep its shape {list(stand_in.shape)}. To resize a "
            "layer, assign it a new nn.Parameter between steps."
        )
    with fsdp_private.bookkeeping():
        owner.move_to(owner.split.own_rows(value), True, value.device)
        Tensor.data.__set__(stand_in, value)  # type: ignore[attr-defined]
    owner.is_exposed = True
