"""Which of our classes does what another library's optimizer does."""

import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardq8._compat import torch_private
from shardq8.errors import NoCounterpartError
from shardq8.optim.classes import BY_RULE_NAME
from shardq8.optim.interop import bitsandbytes, peers
from shardq8.optim.optimizer import Optimizer8bit

_IN_TORCH: dict[type, type[Optimizer8bit]] = {
    getattr(torch.optim, name): cls
    for cls in BY_RULE_NAME.values()
    if (name := cls.__name__.removesuffix("8bit")) in torch.optim.__all__
}
_NO_CODE = {"__init__", "__module__", "__doc__", "__annotations__", "__qualname__"}
_NO_CODE |= {"__firstlineno__", "__static_attributes__", "__dict__", "__weakref__"}


class Counterpart(NamedTuple):
    cls: type[Optimizer8bit]
    defaults: dict[str, Any]
    groups: list[dict[str, Any]]
    """These and the defaults are in the terms of `cls`."""
    fp32_params: frozenset[Tensor] = frozenset()


def counterpart(optimizer: Any) -> Counterpart:
    """Raises NoCounterpartError, with the reason, where a conversion would change what it does."""
    found = _by_class(optimizer)
    step = vars(optimizer).get("step")
    if step is not None and not torch_private.is_scheduler_wrapper(step):
        raise NoCounterpartError(
            f"The step method of this {type(optimizer).__name__} was replaced. Convert it before "
            "that."
        )
    return found


def nearest(optimizer: object) -> type[Optimizer8bit] | None:
    """Suggests the class of ours that is named like the optimizer's, or like one of its bases."""
    names = (cls.__name__.lower() for cls in type(optimizer).__mro__)
    names = (name.removeprefix("fused").removeprefix("sparse") for name in names)
    return next((BY_RULE_NAME[name] for name in names if name in BY_RULE_NAME), None)


def _by_class(optimizer: Any) -> Counterpart:
    if isinstance(optimizer, Optimizer8bit):
        return Counterpart(type(optimizer), optimizer.defaults, optimizer.param_groups)
    for cls in type(optimizer).__mro__:
        if cls in _IN_TORCH:
            return Counterpart(_IN_TORCH[cls], optimizer.defaults, optimizer.param_groups)
        if translate := peers.translator(cls):
            name, lacking = translate(optimizer)
            defaults, *groups = (g | lacking for g in (optimizer.defaults, *optimizer.param_groups))
            return Counterpart(BY_RULE_NAME[name], defaults, groups)
        if (rule_name := bitsandbytes.rule_name(cls, optimizer)) in BY_RULE_NAME:
            return _of_bitsandbytes(optimizer, rule_name)
        if _has_code(cls):
            break
    name = f"{type(optimizer).__module__}.{type(optimizer).__qualname__}"
    if isinstance(optimizer, tuple(_IN_TORCH)):
        reason = f"shardq8 cannot convert {name}. A subclass would lose its code."
    else:
        reason = f"shardq8 cannot convert {name}, whose update it does not know."
    raise NoCounterpartError(f"{reason} See 'What converts' in docs/migrating.md.")


def _has_code(cls: type) -> bool:
    """Whether the class defines more than a constructor, which has done its work already."""
    own = vars(cls).keys() - _NO_CODE
    inherited = getattr(super(cls, cls), "step", None)
    if "step" in own and inherited and inspect.unwrap(cls.step) is inspect.unwrap(inherited):  # type: ignore[attr-defined]
        own.remove("step")  # torch has wrapped it for its hooks
    return bool(own)


def _of_bitsandbytes(optimizer: Any, rule_name: str) -> Counterpart:
    try:
        defaults, *groups = bitsandbytes.live_groups(optimizer, rule_name)
        fp32_params = frozenset(bitsandbytes.fp32_params(optimizer))
    except ValueError as error:
        raise NoCounterpartError(str(error)) from None
    return Counterpart(BY_RULE_NAME[rule_name], defaults, groups, fp32_params)
