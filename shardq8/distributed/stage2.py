"""Stage 2: as stage 1, but a rank keeps only its own part of each gradient."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from shardq8 import _torch_private
from shardq8.distributed.collectives import Group
from shardq8.distributed.reducer import Reducer
from shardq8.distributed.sharded_grad import ShardedGrad, unreduced_error
from shardq8.distributed.stage1 import ShardedState
from shardq8.optim.base import Optimizer8bit


class ShardedGradients(ShardedState):
    shards_gradients = True

    def __init__(self, module: nn.Module, group: Group, bucket_bytes: int) -> None:
        super().__init__(module, group, bucket_bytes)
        self.reducer = Reducer(self)

    def admit(self, optimizer: Optimizer8bit) -> None:
        super().admit(optimizer)
        self.reducer.watch(self.buckets)

    def before_forward(self) -> None:
        """Parameters may have been added to an optimizer, or unfrozen, since the last pass."""
        self.reducer.abandon_failed_pass()
        for optimizer in list(self.optimizers):
            self.admit(optimizer)
        # Those that no optimizer steps are reduced too, or norms would differ from rank to rank.
        if spare := [p for p in self._names if p.requires_grad and p not in self._places]:
            self.place(dict.fromkeys(spare))
            self.reducer.watch(self.buckets)

    def local_grad(self, param: Tensor, grad: Tensor) -> Tensor:
        if not isinstance(grad, ShardedGrad) or grad.share.unreduced is not None:
            error = unreduced_error()
            error.add_note(f"It is the gradient of parameter {self.name(param)!r}.")
            raise error
        return grad.share.values

    def step(self, optimizer: Optimizer8bit, update: Callable[[int], None]) -> None:
        self.reducer.require_idle()
        super().step(optimizer, update)

    def grad_norm(self, params: Sequence[Tensor], order: float) -> Tensor:
        if not order > 0:
            raise ValueError(f"At stage 2 norm_type must be positive, not {order}.")
        shares = [self.local_grad(p, p.grad) for p in params if p.grad is not None]
        held = [values for values in shares if values.numel()] or [params[0].new_zeros(1)]
        local = torch.linalg.vector_norm(_torch_private.norms(held, order).double(), order)
        if math.isinf(order):
            # MAX may drop a NaN, so it travels apart.
            both = torch.stack([local, local.isnan().double()])
            self.group.all_reduce(both, "MAX")
            return both[0].masked_fill(both[1] > 0, math.nan).float()
        total = local**order
        self.group.all_reduce(total)
        return (total ** (1 / order)).float()
