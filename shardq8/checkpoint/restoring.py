"""Puts a checkpoint into live models and optimizers: all of it on every rank, or none."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from shardq8.checkpoint import sealed
from shardq8.distributed.collectives import Group
from shardq8.optim import loading
from shardq8.optim.base import Optimizer8bit
from shardq8.optim.saved import CheckpointError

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
        return ((name, t) for name, t in named if not nn.parameter.is_lazy(t) and not t.is_meta)

    @torch.no_grad()
    def apply(self) -> None:
        for name, tensor in self._tensors():
            if name in self._copies and self._copies[name].shape == tensor.shape:
                tensor.copy_(self._copies[name])


@contextmanager
def undoing(undos: Sequence[Undo]) -> Iterator[None]:
    try:
        yield
    except BaseException:
        for undo in undos:
            undo.apply()
        raise


def fits(module: nn.Module, weights: object) -> bool:
    """Whether loading is sure to succeed. If not, the module's own hooks may yet make it."""
    if not isinstance(weights, Mapping):
        raise CheckpointError("it holds no model's state dict")
    live = module.state_dict()
    return live.keys() == weights.keys() and all(
        isinstance(ours, Tensor)
        and isinstance(weights[name], Tensor)
        and not nn.parameter.is_lazy(ours)
        and ours.shape == weights[name].shape
        for name, ours in live.items()
    )


def load_weights(module: nn.Module, weights: Any, strict: bool) -> None:
    try:
        module.load_state_dict(weights, strict=strict)
    except RuntimeError as error:
        cause = " ".join(str(error).split())
        raise CheckpointError(f"its weights do not fit this model. {cause}") from None


def pair_optimizers(optimizers: Sequence[Any], states: Any) -> list[tuple[Optimizer8bit, Any]]:
    if optimizers and not states:
        raise CheckpointError("it holds no optimizer state, only weights")
    if optimizers and len(states) != len(optimizers):
        raise CheckpointError(
            f"it holds the state of {len(states)} optimizers, and there are {len(optimizers)}"
        )
    return list(zip(optimizers, states or (), strict=False))


def restore(
    source: object,
    group: Group,
    models: Sequence[tuple[nn.Module, Any]] = (),
    optimizers: Sequence[tuple[Optimizer8bit, Any]] = (),
    strict: bool = True,
) -> None:
    undos: list[Undo] = []
    with undoing(undos), group.together(), sealed.blaming(source):
        staged = [loading.stage_with_hooks(optimizer, state) for optimizer, state in optimizers]
        # A copy is the price of trying what may not fit, so the usual load makes none.
        doubtful = not all([fits(module, weights) for module, weights in models])  # noqa: C419
        if doubtful:
            undos += [Undo(module) for module, _ in models]
            for module, weights in models:
                load_weights(module, weights, strict)
    for module, weights in () if doubtful else models:
        load_weights(module, weights, strict)
    for each in staged:
        each.commit(quiet=group.rank != 0)
        each.announce()
