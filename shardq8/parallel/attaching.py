"""Brings optimizers under a model's layout."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from shardq8._compat import torch_private
from shardq8.comm import connections
from shardq8.optim.convert import Selector, check_codec, convert_with, select
from shardq8.optim.optimizer import Optimizer8bit
from shardq8.optim.shard_set import shard_set_of
from shardq8.optim.state import casts
from shardq8.optim.wrapping import with_inner
from shardq8.parallel import agreement, unconverted
from shardq8.parallel.announcement import announce
from shardq8.parallel.engine import ModelEngine


def sharded_in(optimizer: object) -> list[Optimizer]:
    """It, or what it wraps, if that has been attached to a model."""
    ours = [each for each in with_inner(optimizer) if isinstance(each, Optimizer8bit)]
    by_set = {shard_set_of(each): each for each in ours}
    return [each for shard_set, each in by_set.items() if isinstance(shard_set.engine, ModelEngine)]


def is_attached(engine: ModelEngine, optimizer: Optimizer) -> bool:
    if any(each in engine.unconverted for each in with_inner(optimizer)):
        return True
    return any(shard_set_of(each).engine is engine for each in sharded_in(optimizer))


def attach(
    engine: ModelEngine,
    optimizers: Sequence[Optimizer],
    options: Mapping[str, Any],
    fp32_state: Sequence[Selector],
    guard_embeddings: bool,
) -> None:
    """Converts the optimizers in place, and leaves each with this rank's part of its state.

    `guard_embeddings` keeps fp32 state for embeddings that would get the dynamic codec.
    """
    optimizers = [inner for each in optimizers for inner in sharded_in(each) or [each]]
    given, module = [type(each) for each in optimizers], torch_private.uncompiled(engine.module)
    embeddings = select(module, nn.Embedding) | select(module, nn.EmbeddingBag)
    with engine.group.together():
        fp32_params = select_all(module, fp32_state)
        for each in optimizers:
            _require_optimizer(each)
            engine.prepare(each)
        members = engine.synchronised() if engine.group.size > 1 else None
        reasons = {each: unconverted.reason(each, module, members) for each in optimizers}
        if engine.stage == 3:
            _require_converted(reasons)
        to_shard = [each for each, why in reasons.items() if why is None]
        for each in to_shard:
            engine.require_members(unconverted.params_of(each))
            if not _is_converted(each):
                check_codec(each, options)
        for each in to_shard:
            if not _is_converted(each):
                _undo_loading_by_position(each, engine)
                convert_with(each, options, fp32_params, embeddings if guard_embeddings else set())
            engine.check(each)
    facts = (fact for each in optimizers for fact in agreement.optimizer_facts(each, engine.module))
    agreement.require_same(facts, engine.group)
    for shard_set in sorted(
        map(shard_set_of, to_shard), key=lambda shard_set: shard_set.engine.ranks == 1
    ):
        engine.adopt(shard_set)
        if engine.stage == 3 and shard_set.needs_matrices:  # Muon's matrices go by all-to-all
            connections.open_pairs(engine.shard_group)
    for each, why in reasons.items():
        if why is not None:
            engine.leave_whole(each)
            if engine.group.rank == 0:
                unconverted.warn(each, why, engine)
    announce(given, optimizers, engine.description, engine.group)


def _is_converted(optimizer: Optimizer) -> bool:
    """As one is that was sharded before, such as by an earlier `fit`."""
    return isinstance(optimizer, Optimizer8bit) and shard_set_of(optimizer).engine.ranks > 1


def check_for_stage_3(
    module: nn.Module,
    optimizers: Sequence[Optimizer],
    options: Mapping[str, Any],
    fp32_state: Sequence[Selector],
) -> None:
    """A model that FSDP2 has sharded cannot be made whole again, so these are refused first."""
    select_all(module, fp32_state)
    for each in optimizers:
        _require_optimizer(each)
        if isinstance(each, Optimizer8bit):
            shard_set_of(each).require_whole("A change to stage 3")
    members = dict.fromkeys(module.parameters())
    _require_converted({each: unconverted.reason(each, module, members) for each in optimizers})
    for each in optimizers:
        check_codec(each, options)


def _require_optimizer(optimizer: object) -> None:
    if not (with_inner(optimizer) and hasattr(optimizer, "param_groups")):
        raise TypeError(f"shardq8 needs an optimizer, not a {type(optimizer).__name__}.")


def _require_converted(reasons: Mapping[Optimizer, str | None]) -> None:
    for optimizer, why in reasons.items():
        if why is not None:
            raise ValueError(
                f"Stage 3 cannot run this {type(optimizer).__name__}, which would need whole "
                f"weights. {why} Use stage=2, where it runs as under DDP."
            )


def _undo_loading_by_position(optimizer: Optimizer, engine: ModelEngine) -> None:
    """torch's loader goes by position, and leaves the saved names, which show any other order."""
    names = engine.synchronised()
    was_loaded = any(map(casts.went_through_torch, optimizer.state.values()))
    for group in optimizer.param_groups if was_loaded else ():
        saved, live = group.get("param_names", []), [names.get(p, "") for p in group["params"]]
        if saved != live and sorted(saved) == sorted(live):
            states = [optimizer.state.pop(param, None) for param in group["params"]]
            by_name = dict(zip(saved, states, strict=True))
            optimizer.state.update({p: s for p in group["params"] if (s := by_name[names[p]])})
            group["param_names"] = live


def select_all(module: nn.Module, selectors: Sequence[Selector]) -> set[Tensor]:
    chosen: set[Tensor] = set()
    for selector in selectors:
        if not (found := select(module, selector)):
            names = [name for name, _ in module.named_parameters()][:3]
            raise ValueError(
                f"fp32_state={selector!r} matches no parameter. Names look like {names}."
            )
        chosen |= found
    return chosen
