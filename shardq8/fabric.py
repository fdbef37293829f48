"""The strategy for Lightning Fabric."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from lightning.fabric.strategies import DDPStrategy
from torch import nn
from torch.optim import Optimizer

from shardq8._compat.lightning.strategy import FabricSyncControl, fabric_state_as_dicts
from shardq8._text import printable
from shardq8.checkpoint import reading, restoring, save
from shardq8.checkpoint.format import sealed
from shardq8.comm import side_group
from shardq8.comm.group import Group
from shardq8.errors import CheckpointError
from shardq8.integrations.lightning import registry
from shardq8.integrations.lightning.common import CommonStrategy
from shardq8.optim.shard_set import require_finished_steps
from shardq8.parallel.engine import engines_with, group_of
from shardq8.parallel.wrappers import unwrapped

__all__ = ["ShardQ8Strategy"]

_LOADERS = "shardq8_loader_states"


class ShardQ8Strategy(CommonStrategy, DDPStrategy):  # type: ignore[misc]
    """Converts the optimizers given to `fabric.setup` to 8-bit state, and shards that state."""

    _saving = False

    def module_init_context(self, empty_init: bool | None = None) -> Any:
        return self._init_context(empty_init, super().module_init_context)

    def module_to_device(self, module: nn.Module) -> None:
        if not self._config.shards_weights:  # which moves one block at a time
            super().module_to_device(module)

    def setup_module(self, module: nn.Module) -> Any:
        self._group.meet("fabric.setup")
        FabricSyncControl().install(self)
        wrapper = self._wrap(module)
        side_group.connect_or_warn(self._group)
        return wrapper

    def setup_optimizer(self, optimizer: Optimizer) -> Optimizer:
        first = next(param for group in optimizer.param_groups for param in group["params"])
        if not (engines := [each for each in engines_with([first]) if each.wrapper is not None]):
            raise ValueError("Set up the model before its optimizer.")
        self._attach(engines[0], [optimizer])
        return optimizer

    def get_module_state_dict(self, module: nn.Module) -> dict[str, Any]:
        return unwrapped(module).state_dict()

    def get_optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        """Outside `fabric.save`, a sharded optimizer refuses: it holds only this rank's shards."""
        read = self._own_state if self._saving else super().get_optimizer_state
        return read(optimizer)

    def save_checkpoint(  # type: ignore[override]
        self, path: Any, state: dict[str, Any], storage_options: Any = None, filter: Any = None
    ) -> None:
        self._group.meet("fabric.save", way_out=save.EVERY_RANK_SAVES)
        models = [each for each in state.values() if isinstance(each, nn.Module)]
        self._saving = True
        try:
            with self._group.together():
                require_finished_steps(models)
                content = fabric_state_as_dicts(self, state, filter)
        finally:
            self._saving = False
        content = _with_all_loaders(content, state, self._group)
        spread = [unwrapped(model) for model in models if group_of(model)]
        alike = [weight for model in spread for weight in save.replicated_weights(model)]
        self._write(content, path, storage_options, alike)

    def load_checkpoint(  # type: ignore[override]
        self, path: Any, state: Any = None, strict: bool = True, weights_only: bool | None = None
    ) -> dict[str, Any]:
        self._group.meet("fabric.load")
        content = self._read(path, weights_only)
        if isinstance(state, nn.Module | Optimizer):  # fabric.load_raw
            state, content = {"": state}, {"": content}
        if isinstance(content, Mapping) and _LOADERS in content:
            content = _with_own_loaders(content, state or {}, self._group)
        if not state:
            return reading.detach(content)
        with sealed.blaming(path):
            if not isinstance(content, Mapping):
                raise CheckpointError("fabric.save did not write it")
            if strict and (missing := [key for key in state if key not in content]):
                raise CheckpointError(f"it has no {missing[0]!r}. Pass strict=False to skip that")
        found = {key: live for key, live in state.items() if key in content}
        models = {k: unwrapped(live) for k, live in found.items() if isinstance(live, nn.Module)}
        optimizers = {k: live for k, live in found.items() if isinstance(live, Optimizer)}
        rest = reading.detach({k: v for k, v in content.items() if k not in models | optimizers})
        others = {key: live for key, live in found.items() if key in rest}
        stateful = {k: live for k, live in others.items() if hasattr(live, "load_state_dict")}
        weights = [(model, content[key]) for key, model in models.items()]
        states = [(optimizer, content[key]) for key, optimizer in optimizers.items()]
        with (
            restoring.restoring(path, self._group, weights, states, strict),
            restoring.undoing([restoring.AttributesUndo(*stateful.values())]),
            self._group.together(),
        ):
            for key, live in stateful.items():
                live.load_state_dict(rest.pop(key))
        for key in others.keys() - stateful.keys():
            state[key] = rest.pop(key)
        return rest


def _is_stateful_loader(live: object) -> bool:
    is_loader = isinstance(live, Iterable) and not isinstance(live, nn.Module)
    return is_loader and hasattr(live, "load_state_dict")


def _with_all_loaders(content: dict[str, Any], state: Mapping[str, Any], group: Group) -> Any:
    """Adds every rank's loader states to rank 0's `content`. Fabric would save only rank 0's."""
    own = {key: content[key] for key in content if _is_stateful_loader(state[key])}
    everyones = group.collect(own)
    return content | {_LOADERS: everyones} if any(everyones[1:]) else content


def _with_own_loaders(content: Mapping[str, Any], state: Mapping[str, Any], group: Group) -> Any:
    """Returns `content` with this rank's loader states in the place of rank 0's."""
    content = dict(content)
    everyones = content.pop(_LOADERS, ())
    if len(everyones) == group.size:
        return content | everyones[group.rank]
    if everyones and group.rank == 0 and (names := [key for key in everyones[0] if key in state]):
        warnings.warn(
            f"This checkpoint is from {len(everyones)} ranks and the run has {group.size}, so "
            f"every rank gets rank 0's state of {printable(names)}. Samples may be repeated or "
            "left out.",
            stacklevel=1,
        )
    return content


registry.register_names()
