"""Puts a checkpoint into live models and optimizers: all of it on every rank, or none."""

import copy
import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from shardq8 import _interrupts
from shardq8.checkpoint import peers
from shardq8.checkpoint.format import sealed, sharded_read
from shardq8.checkpoint.weights import WeightsLoad, is_writable
from shardq8.comm.group import Group
from shardq8.errors import CheckpointError
from shardq8.optim.optimizer import Optimizer8bit
from shardq8.optim.placement import dtensor
from shardq8.optim.state import schema
from shardq8.optim.state_dict.loading import StateLoad
from shardq8.optim.wrapping import with_inner

# Ours come first. The others are what plain training loops tend to use.
WEIGHT_KEYS = ("state_dict", "model", "model_state_dict")
OPTIMIZER_KEYS = ("optimizer_states", "optimizer", "optimizer_state_dict", "optim")


def restore(
    origin: object,
    group: Group,
    models: Sequence[tuple[nn.Module, Any]] = (),
    optimizers: Sequence[tuple[Any, Any]] = (),
    strict: bool = True,
    copies: Sequence["Undo"] = (),
) -> None:
    """Loads each model and optimizer from what it is paired with. Call it on every rank.

    Errors name `origin`. `copies` are those of the models, if the caller has taken them already.
    """
    with restoring(origin, group, models, optimizers, strict, copies):
        pass


@contextmanager
def restoring(
    origin: object,
    group: Group,
    models: Sequence[tuple[nn.Module, Any]] = (),
    optimizers: Sequence[tuple[Any, Any]] = (),
    strict: bool = True,
    copies: Sequence["Undo"] = (),
) -> Iterator[None]:
    """Acts as `restore`, but changes nothing if the block, which loads other things, fails."""
    with group.together(), sealed.blaming(origin):
        modules = [module for module, _ in models]
        optimizers = [(o, peers.in_optimizer_order(s, o, modules)) for o, s in optimizers]
    unconverted = [
        (optimizer, copy.deepcopy(sharded_read.materialise(state)))
        for optimizer, state in optimizers
        if not isinstance(optimizer, Optimizer8bit)
    ]
    ours = [pair for pair in optimizers if isinstance(pair[0], Optimizer8bit)]
    with group.together(), sealed.blaming(origin):
        states = [StateLoad(optimizer, state) for optimizer, state in ours]
        weights = [WeightsLoad(module, saved, strict) for module, saved in models]
    loads: list[StateLoad | WeightsLoad] = [*states, *weights]
    needs = itertools.chain.from_iterable(each.needs() for each in loads)
    with sharded_read.fetching([*ours, *models], needs), group.together(), sealed.blaming(origin):
        for load in loads:
            load.read()
        # Weights that may yet fail go in first, at the price of a copy of the model.
        is_sure = all(each.can_be_tried for each in weights)
    undos: list[Undo | AttributesUndo] = []
    with undoing(undos):
        with group.together(), sealed.blaming(origin):
            if not is_sure:
                undos += copies or [Undo(module) for module, _ in models]
                for load in weights:
                    load.commit()
            for optimizer, state in unconverted:  # there is no trying these out first
                undos.append(AttributesUndo(*with_inner(optimizer)))
                _load_unconverted(optimizer, state)
        yield
    with _interrupts.deferred():
        for load in weights if is_sure else ():
            load.commit()
        for load in states:
            load.commit(quiet=group.rank != 0)
    for load in states:
        load.run_post_hooks()


def pair_optimizers(optimizers: Sequence[Any], states: Any) -> list[tuple[Any, Any]]:
    if optimizers and not states:
        raise CheckpointError("it holds no optimizer state, only weights")
    if optimizers and len(states) != len(optimizers):
        raise CheckpointError(
            f"it holds the state of {len(states)} optimizers, and there are {len(optimizers)}"
        )
    return list(zip(optimizers, states or (), strict=False))


def _load_unconverted(optimizer: Any, state: Any) -> None:
    name = type(optimizer).__name__
    holds_ours = any(isinstance(each, Optimizer8bit) for each in with_inner(optimizer))
    if isinstance(state, Mapping) and schema.HEADER in state and not holds_ours:
        raise CheckpointError(
            f"it holds 8-bit state, and {name} is not a shardq8 optimizer. Call shardq8.convert or "
            "shardq8.shard first, or export the state with `shardq8 convert --to torch`"
        )
    try:
        optimizer.load_state_dict(state)
    except CheckpointError:
        raise
    except (KeyError, TypeError, ValueError) as error:
        raise CheckpointError(
            f"its optimizer state does not fit this {name} ({error!r})"
        ) from error


class Undo:
    """Keeps a copy of a model's tensors and extra state on the host, to put back if a load fails.

    It goes by name, since the model may be moved to a device before the load has ended.
    """

    def __init__(self, module: nn.Module, with_frozen: bool = True) -> None:
        self._module, self._with_frozen = module, with_frozen
        self._lazy = {name: type(t) for name, t in self._tensors() if nn.parameter.is_lazy(t)}
        self._copies = {
            name: dtensor.local(tensor).detach().to("cpu", copy=True)
            for name, tensor in self._tensors()
            if name not in self._lazy and not tensor.is_meta
        }
        self._extras = [
            (each, copy.deepcopy(each.get_extra_state()))
            for each in module.modules()
            if type(each).get_extra_state is not nn.Module.get_extra_state
            and type(each).set_extra_state is not nn.Module.set_extra_state
        ]

    def _tensors(self) -> Iterator[tuple[str, Tensor]]:
        named = self._module.named_parameters()
        yield from ((name, p) for name, p in named if p.requires_grad or self._with_frozen)
        yield from self._module.named_buffers()

    @torch.no_grad()
    def apply(self) -> None:
        for module, state in self._extras:
            module.set_extra_state(state)
        for name, tensor in self._tensors():
            if name in self._lazy and not nn.parameter.is_lazy(tensor):
                tensor.data = tensor.new_empty(0)
                tensor.__class__ = self._lazy[name]
            elif (before := self._copies.get(name)) is None:
                continue
            elif before.shape != (local := dtensor.local(tensor)).shape:
                local.data = before.to(local.device)  # the module's own code has resized it
            elif is_writable(local):
                local.copy_(before)


class AttributesUndo:
    """Undoes the load of optimizers and schedulers, which replaces attributes and changes none."""

    def __init__(self, *holders: Any) -> None:
        self._attributes = [(vars(h), dict(vars(h))) for h in holders if hasattr(h, "__dict__")]

    def apply(self) -> None:
        for live, before in self._attributes:
            live.clear()
            live.update(before)


@contextmanager
def undoing(undos: Sequence[Undo | AttributesUndo]) -> Iterator[None]:
    try:
        yield
    except BaseException:
        for undo in undos:
            undo.apply()
        raise
