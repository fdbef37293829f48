"""Brings optimizers under a model's layout."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from shardq8 import _torch_private
from shardq8.distributed import agreement, unconverted
from shardq8.distributed.announcement import announce
from shardq8.distributed.layout import LaneLayout
from shardq8.optim.base import Optimizer8bit
from shardq8.optim.convert import Selector, convert_with, select
from shardq8.optim.core import Core, core_of
from shardq8.optim.wrapping import with_inner
from shardq8.state import casts, fitting
from shardq8.state.param_state import codec_of, is_unstarted, others_in, stored_in
from shardq8.state.source import Saved


def sharded_in(optimizer: object) -> list[Optimizer]:
    """It, or what it wraps, if that has been attached to a model."""
    ours = [each for each in with_inner(optimizer) if isinstance(each, Optimizer8bit)]
    by_core = {core_of(each): each for each in ours}
    return [each for core, each in by_core.items() if isinstance(core.layout, LaneLayout)]


def is_attached(layout: LaneLayout, optimizer: Optimizer) -> bool:
    if any(each in layout.unconverted for each in with_inner(optimizer)):
        return True
    return any(core_of(each).layout is layout for each in sharded_in(optimizer))


def attach(
    layout: LaneLayout,
    optimizers: Sequence[Optimizer],
    options: Mapping[str, Any],
    fp32_state: Sequence[Selector],
    guard_embeddings: bool,
) -> None:
    """Converts the optimizers in place, and leaves each with this rank's part of its state.

    `guard_embeddings` keeps fp32 state for embeddings that would get the dynamic codec.
    """
    optimizers = [inner for each in optimizers for inner in sharded_in(each) or [each]]
    given, module = [type(each) for each in optimizers], _torch_private.uncompiled(layout.module)
    embeddings = select(module, nn.Embedding) | select(module, nn.EmbeddingBag)
    with layout.group.together():
        fp32_params = _select_all(module, fp32_state)
        for each in optimizers:
            if not (with_inner(each) and hasattr(each, "param_groups")):
                raise TypeError(f"shardq8 needs an optimizer, not a {type(each).__name__}.")
        reasons = {each: unconverted.reason(each, layout) for each in optimizers}
        to_shard = [each for each, why in reasons.items() if why is None]
        for each in to_shard:
            layout.require_members(each)
        for each in to_shard:
            # One that was sharded before, as by an earlier `fit`, is converted already.
            if not (isinstance(each, Optimizer8bit) and core_of(each).layout.ranks > 1):
                _undo_loading_by_position(each, layout)
                convert_with(each, options, fp32_params, embeddings if guard_embeddings else set())
            layout.check(each)
    facts = (fact for each in optimizers for fact in agreement.optimizer_facts(each, layout.module))
    agreement.require_same(facts, layout.group)
    for core in sorted(map(core_of, to_shard), key=lambda core: core.layout.ranks == 1):
        _keep_own_part(core, layout)
    for each, why in reasons.items():
        if why is not None:
            layout.leave_whole(each)
            if layout.group.rank == 0:
                unconverted.warn(each, why, layout)
    announce(given, optimizers, layout.description, layout.group)


def _undo_loading_by_position(optimizer: Optimizer, layout: LaneLayout) -> None:
    """torch's loader goes by position, and leaves the saved names, which show any other order."""
    names = layout.synchronised()
    was_loaded = any(map(casts.went_through_torch, optimizer.state.values()))
    for group in optimizer.param_groups if was_loaded else ():
        saved, live = group.get("param_names", []), [names.get(p, "") for p in group["params"]]
        if saved != live and sorted(saved) == sorted(live):
            states = [optimizer.state.pop(param, None) for param in group["params"]]
            by_name = dict(zip(saved, states, strict=True))
            optimizer.state.update({p: s for p in group["params"] if (s := by_name[names[p]])})
            group["param_names"] = live


def _select_all(module: nn.Module, selectors: Sequence[Selector]) -> set[Tensor]:
    chosen: set[Tensor] = set()
    for selector in selectors:
        if not (found := select(module, selector)):
            names = [name for name, _ in module.named_parameters()][:3]
            raise ValueError(
                f"fp32_state={selector!r} matches no parameter. Names look like {names}."
            )
        chosen |= found
    return chosen


def _keep_own_part(core: Core, layout: LaneLayout) -> None:
    earlier, states = core.layout, core.optimizer.state
    if isinstance(earlier, LaneLayout) and earlier.ranks > 1:
        layout.inherit(earlier)
    layout.cores[core] = None
    core.use(layout)
    for spec in core.plan().specs:
        if earlier.ranks == 1 and not is_unstarted(spec.rule, held := states.get(spec.param, {})):
            whole = Saved(spec.rule, codec_of(spec.rule, held), stored_in(held), int(held["step"]))
            states[spec.param] = fitting.restored(spec, whole, others_in(spec.rule, held))
