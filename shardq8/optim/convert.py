"""Turns another library's optimizer into one of ours, in place."""

import fnmatch
import sys
import weakref
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from shardq8._compat import torch_private
from shardq8._plain import plain
from shardq8.codecs import codec_named, require_suited
from shardq8.optim.counterparts import counterpart
from shardq8.optim.optimizer import Optimizer8bit, adopt, choose_who_unscales, family_of
from shardq8.optim.options import OPTION_NAMES
from shardq8.optim.shard_set import shard_set_of
from shardq8.optim.state import casts
from shardq8.optim.state_dict import loading, saving

Selector = str | type[nn.Module]


def convert(optimizer: Optimizer, **options: Any) -> Optimizer8bit:
    """Gives an optimizer 8-bit state, and returns the same object.

    Its param groups, hooks and state carry over, and schedulers and closures that hold it stay
    valid. `options` are those that our optimizers add to torch's, such as `codec`.
    """
    return convert_with(optimizer, options, set(), set())


def check_codec(optimizer: Optimizer, options: Mapping[str, Any]) -> None:
    """Refuses a codec that does not suit the rule as `convert_with` would, but converts nothing."""
    if (codec := options.get("codec")) is None:
        return
    cls, defaults, groups, _ = counterpart(optimizer)
    family, lacking = family_of(cls), cls([torch.zeros(1, 1)]).defaults
    for group in groups:
        settings = lacking | _with_options(group, defaults, {"codec": codec})
        require_suited(codec_named(settings["codec"]), family.rule(settings), family.name)


def convert_with(
    optimizer: Any, options: Mapping[str, Any], fp32_params: set[Tensor], embeddings: set[Tensor]
) -> Optimizer8bit:
    """Converts, with fp32 state for `fp32_params`, and under the dynamic codec for `embeddings`."""
    cls, defaults, groups, already_fp32 = counterpart(optimizer)
    options = {name: plain(value) for name, value in options.items() if value is not None}
    if unknown := options.keys() - OPTION_NAMES:
        raise TypeError(f"Unknown option {min(unknown)!r}. There are {', '.join(OPTION_NAMES)}.")
    ours = isinstance(optimizer, Optimizer8bit)
    if ours:
        shard_set_of(optimizer).require_whole("A conversion")

    # All that can fail happens to a stand-in.
    draft = cls.__new__(cls)
    draft.state = defaultdict(dict)
    if any(map(casts.went_through_torch, optimizer.state.values())):
        defaults = defaults | _common_options(groups, OPTION_NAMES)
    draft.defaults = defaults | options
    draft.param_groups = [_with_options(group, defaults, options) for group in groups]
    adopt(draft, {} if ours else cls([torch.zeros(1, 1)]).defaults)
    shard_set = shard_set_of(draft)
    shard_set.fp32_params |= fp32_params | already_fp32
    for group in draft.param_groups:
        if group["codec"] == "dynamic":
            shard_set.fp32_params |= embeddings.intersection(group["params"])
    if ours:
        earlier = shard_set_of(optimizer)
        earlier.require_finished_step()
        shard_set.fp32_params |= earlier.fp32_params
        shard_set.skipped, shard_set.clip = earlier.skipped, earlier.clip
    if any(optimizer.state.values()):
        saved = saving.write(optimizer, as_shards=False) if ours else _plain_state_dict(optimizer)
        loading.load(draft, saved, hooks=False)

    for group, converted in zip(optimizer.param_groups, draft.param_groups, strict=True):
        group.clear()
        group.update(converted)
    vars(optimizer).update(vars(draft), param_groups=optimizer.param_groups)
    vars(optimizer).pop("step", None)
    optimizer.__class__, shard_set.optimizer = cls, weakref.proxy(optimizer)
    torch_private.install_step_hooks(optimizer)
    if not ours:
        choose_who_unscales(optimizer)
    return optimizer


def _with_options(
    group: dict[str, Any], defaults: dict[str, Any], options: dict[str, Any]
) -> dict[str, Any]:
    """A group keeps an option that it set for itself."""
    return group | {k: v for k, v in options.items() if group.get(k) == defaults.get(k)}


def _common_options(groups: list[dict[str, Any]], names: Iterable[str]) -> dict[str, Any]:
    """torch's loader copies our options from the checkpoint, as if each group had set them."""
    first = {name: groups[0][name] for name in names if name in groups[0]}
    return {k: v for k, v in first.items() if all(group.get(k) == v for group in groups)}


def _plain_state_dict(optimizer: Optimizer) -> dict[str, Any]:
    """Returns the state dict without running the user's hooks, which are meant for checkpoints."""
    groups = [{**g, "params": list(map(id, g["params"]))} for g in optimizer.param_groups]
    return {"state": {id(p): state for p, state in optimizer.state.items()}, "param_groups": groups}


def as_selectors(
    selectors: Selector | Iterable[Selector], option: str = "fp32_state"
) -> tuple[Selector, ...]:
    selectors = plain(selectors)
    chosen = tuple(selectors) if isinstance(selectors, list | tuple | set) else (selectors,)
    for one in chosen:
        if not (isinstance(one, str) or (isinstance(one, type) and issubclass(one, nn.Module))):
            raise TypeError(f"{option} takes module types and name patterns, not {one!r}.")
    return tuple(map(_class_if_named, chosen))


def _class_if_named(selector: Selector) -> Selector:
    """A config file can only give a class as text, such as "torch.nn.Embedding"."""
    package, _, name = selector.rpartition(".") if isinstance(selector, str) else ("", "", "")
    named = getattr(sys.modules.get(package), name, None)
    return named if isinstance(named, type) and issubclass(named, nn.Module) else selector


def select_all(module: nn.Module, selectors: Iterable[Selector] | None) -> set[Tensor]:
    chosen: set[Tensor] = set()
    for selector in selectors or ():
        if not (found := select(module, selector)):
            names = [name for name, _ in module.named_parameters()][:3]
            raise ValueError(
                f"fp32_state={selector!r} matches no parameter. Names look like {names}."
            )
        chosen |= found
    return chosen


def select(model: nn.Module, selector: Selector) -> set[Tensor]:
    """Returns the parameters in modules of a type, or whose own or module's name fits a pattern."""
    named = model.named_parameters(remove_duplicate=False)
    inside = (param for each in select_modules(model, selector) for param in each.parameters())
    return {*inside, *(param for name, param in named if _fits(selector, name, param))}


def select_modules(model: nn.Module, selector: Selector) -> list[nn.Module]:
    named = model.named_modules(remove_duplicate=False)
    return [module for name, module in named if _fits(selector, name, module)]


def _fits(selector: Selector, name: str, owner: object) -> bool:
    if isinstance(selector, str):
        return name == selector or fnmatch.fnmatchcase(name, selector)
    return isinstance(owner, selector)
