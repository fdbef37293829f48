from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from shardq8.optim import mesh

if TYPE_CHECKING:
    from shardq8.optim.base import Optimizer8bit


class Sharing:
    """Which part of each parameter this process steps. Here: all that it holds.

    shardq8.distributed overrides this, so that the optimizers know nothing of ranks.
    """

    world_size = 1
    shards_gradients = False

    def admit(self, optimizer: "Optimizer8bit") -> None:
        """Finds a place for parameters that were added since the last call."""

    def run(self, param: Tensor) -> tuple[int, int]:
        """The row-major elements whose state is here. A DTensor's count from its local shard."""
        return 0, mesh.local(param).numel()

    def name(self, param: Tensor) -> str | None:
        return None

    def phase(self, param: Tensor) -> int:
        """Parameters of one phase are updated together."""
        return 0

    def local_grad(self, param: Tensor, grad: Tensor) -> Tensor:
        """The whole gradient, or with `shards_gradients` a flat one for this process's run."""
        return grad

    def step(self, optimizer: "Optimizer8bit", update: Callable[[int], None]) -> None:
        """Calls `update` for each phase, and makes every process see the new weights."""
        update(0)

    def sum_(self, tensor: Tensor) -> None:
        """Sums over the processes, in place."""

    def grad_norm(self, params: Sequence[Tensor], order: float) -> Tensor:
        grads = [param.grad for param in params if param.grad is not None]
        if any(type(grad) is not Tensor and mesh.is_dtensor(grad) for grad in grads):
            return mesh.grad_norm(params, order)
        return torch.nn.utils.get_total_norm(grads, order)
