"""What the layouts of all stages have in common: one model, its ranks and its optimizers."""

import weakref
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from shardq8._compat import torch_private
from shardq8.comm.hybrid import Groups
from shardq8.optim.engine import Engine
from shardq8.optim.shard_set import ShardSet


class ModelEngine(Engine):
    stage: int

    def __init__(self, module: nn.Module, groups: Groups) -> None:
        self.module, self.group, self.shard_group = module, groups.world, groups.shard_group
        self.ranks = groups.shard_group.size
        self.replica, self.replicas = groups.replicas.rank, groups.replicas.size
        self.unconverted: weakref.WeakKeyDictionary[Optimizer, None] = weakref.WeakKeyDictionary()
        self.shard_sets: weakref.WeakKeyDictionary[ShardSet, None] = weakref.WeakKeyDictionary()
        self._names = self.synchronised()

    @property
    def description(self) -> str:
        return f"stage {self.stage}" + f", in groups of {self.ranks}" * (self.replicas > 1)

    def prepare(self, optimizer: Optimizer) -> None:
        """Comes before the optimizer is converted."""

    def check(self, optimizer: Optimizer) -> None:
        """Refuses, or warns of, what this layout cannot do for a converted optimizer."""

    def adopt(self, shard_set: ShardSet) -> None:
        """Leaves the optimizer with this rank's part of its state."""
        self.shard_sets[shard_set] = None
        shard_set.use(self)

    def leave_whole(self, optimizer: Optimizer) -> None:
        """For one that is not ours, and needs whole gradients."""
        self.unconverted[optimizer] = None

    def synchronised(self) -> dict[Tensor, str]:
        """The parameters whose gradients are reduced, with their names."""
        ignored = torch_private.names_ignored_by_ddp(self.module)
        named = torch_private.uncompiled(self.module).named_parameters()
        return {param: name for name, param in named if name not in ignored}

    def name(self, param: Tensor) -> str | None:
        return self._names.get(param)

    def require_members(self, params: Iterable[Tensor]) -> None:
        self._names = self.synchronised()
        for index, param in enumerate(params):
            if param not in self._names and self.group.size > 1:
                raise ValueError(
                    f"The optimizer's parameter {index} (shape {list(param.shape)}) is not among "
                    "those that the model synchronises, so its gradient would differ from rank to "
                    "rank. Register it in the model."
                )

    def require_ready(self) -> None:
        if self.group.size > 1:
            require_outside_backward()

    def stop(self) -> None:
        """Takes our hooks off the module."""


STAGE_3_ENGINES: weakref.WeakSet[ModelEngine] = weakref.WeakSet()
"""The hooks on a sharded model keep its layout alive."""


def stage_3_engine(module: object) -> Any:
    """Returns the FsdpLayout of a model, or None. Importing that class would take a second."""
    return next((engine for engine in STAGE_3_ENGINES if engine.module is module), None)


def require_outside_backward() -> None:
    if torch_private.in_backward():
        raise RuntimeError(
            "optimizer.step() was called during the backward pass, as from a gradient hook, where "
            "gradients have not been reduced over the ranks yet. Call it after backward(). To step "
            "sooner, pass stage=2 and step_in_backward=True."
        )
