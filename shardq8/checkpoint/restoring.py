"""Puts a checkpoint into live models and optimizers: all of it on every rank, or none."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from shardq8 import _torch_private
from shardq8.checkpoint import lines, row_weights, sealed, weight_names
from shardq8.comm.group import Group
from shardq8.errors import CheckpointError
from shardq8.optim import loading
from shardq8.optim.base import Optimizer8bit
from shardq8.optim.wrapping import with_inner
from shardq8.placement import dtensor
from shardq8.state import schema

# Ours come first. The others are what plain training loops tend to use.
WEIGHT_KEYS = ("state_dict", "model", "model_state_dict")
OPTIMIZER_KEYS = ("optimizer_states", "optimizer", "optimizer_state_dict")


class Undo:
    """A host copy of a model's tensors, to put back if the load fails later."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._copies = {name: t.detach().to("cpu", copy=True) for name, t in self._tensors()}

    def _tensors(self) -> Iterator[tuple[str, Tensor]]:
        named = (*self._module.named_parameters(), *self._module.named_buffers())
        real = ((name, t) for name, t in named if not nn.parameter.is_lazy(t) and not t.is_meta)
        return ((name, dtensor.local(tensor)) for name, tensor in real)

    @torch.no_grad()
    def apply(self) -> None:
        for name, tensor in self._tensors():
            if name in self._copies and self._copies[name].shape == tensor.shape:
                tensor.copy_(self._copies[name])


class _OptimizerUndo:
    """torch's loader replaces an optimizer's containers, and leaves the old ones as they were."""

    def __init__(self, optimizer: Any) -> None:
        self._attributes = [(each, dict(vars(each))) for each in with_inner(optimizer)]

    def apply(self) -> None:
        for optimizer, attributes in self._attributes:
            vars(optimizer).update(attributes)


@contextmanager
def undoing(undos: Sequence[Undo | _OptimizerUndo]) -> Iterator[None]:
    try:
        yield
    except BaseException:
        for undo in undos:
            undo.apply()
        raise


def _matched(module: nn.Module, weights: object) -> tuple[Mapping[str, Any], bool]:
    """The weights under the module's own names, and whether loading them is sure to succeed."""
    if not isinstance(weights, Mapping):
        raise CheckpointError("it holds no model's state dict")
    if any(param.is_meta for param in module.parameters()):  # torch would only warn
        raise CheckpointError(
            "it cannot be loaded into a model on the meta device. First build the model on the "
            "CPU, give it memory with to_empty(), or shard it at stage 3"
        )
    live = module.state_dict()
    weights = row_weights.own_parts(live, weight_names.renamed(weights, live))
    return weights, _fits(live, weights)


def _fits(live: Mapping[str, Any], weights: Mapping[str, Any]) -> bool:
    """If not, the module's own hooks may yet make them."""
    return live.keys() == weights.keys() and all(
        isinstance(ours, Tensor)
        and isinstance(weights[name], Tensor | row_weights.Rows)
        and not nn.parameter.is_lazy(ours)
        and ours.shape == weights[name].shape
        for name, ours in live.items()
    )


def load_weights(module: nn.Module, weights: Any, strict: bool) -> None:
    if any(isinstance(each, row_weights.Rows) for each in weights.values()):
        weights = row_weights.put_in(module.state_dict(), weights)
    try:
        module.load_state_dict(weights, strict=strict)
    except RuntimeError as error:
        cause = " ".join(str(error).split())
        raise CheckpointError(f"its weights do not fit this model. {cause}") from None


def pair_optimizers(optimizers: Sequence[Any], states: Any) -> list[tuple[Any, Any]]:
    if optimizers and not states:
        raise CheckpointError("it holds no optimizer state, only weights")
    if optimizers and len(states) != len(optimizers):
        raise CheckpointError(
            f"it holds the state of {len(states)} optimizers, and there are {len(optimizers)}"
        )
    return list(zip(optimizers, states or (), strict=False))


def _after_hooks(optimizer: Optimizer8bit, state: Any) -> Any:
    """Apart from the staging, which may run twice."""
    for hook in _torch_private.hooks(optimizer, "load_state_dict_pre"):
        if isinstance(state, Mapping):  # staging refuses anything else
            state = dict(state)
            state = hook(optimizer, state) or state
    return state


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


def restore(
    source: object,
    group: Group,
    models: Sequence[tuple[nn.Module, Any]] = (),
    optimizers: Sequence[tuple[Any, Any]] = (),
    strict: bool = True,
) -> None:
    unconverted = [
        (optimizer, copy.deepcopy(lines.materialise(state)))
        for optimizer, state in optimizers
        if not isinstance(optimizer, Optimizer8bit)
    ]
    optimizers = [pair for pair in optimizers if isinstance(pair[0], Optimizer8bit)]
    with group.together(), sealed.blaming(source):
        states = [_after_hooks(optimizer, state) for optimizer, state in optimizers]

    def stage() -> tuple[list[loading.Staged], list[tuple[nn.Module, Any, bool]]]:
        with sealed.blaming(source):
            staged = [loading.stage(o, s) for (o, _), s in zip(optimizers, states, strict=True)]
            return staged, [(module, *_matched(module, weights)) for module, weights in models]

    staged, matched = lines.with_state_at_hand([states, list(models)], group, stage)
    undos: list[Undo | _OptimizerUndo] = []
    with undoing(undos), group.together(), sealed.blaming(source):
        # A copy is the price of trying what may not fit, so the usual load makes none.
        doubtful = not all(fits for *_, fits in matched)
        if doubtful:
            undos += [Undo(module) for module, _ in models]
            for module, weights, _ in matched:
                load_weights(module, weights, strict)
        for optimizer, state in unconverted:  # there is no trying these out first
            undos.append(_OptimizerUndo(optimizer))
            _load_unconverted(optimizer, state)
    for module, weights, _ in () if doubtful else matched:
        load_weights(module, weights, strict)
    for each in staged:
        each.commit(quiet=group.rank != 0)
        each.announce()
