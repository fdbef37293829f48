"""Decides which gradients add up in fp32: those of 16-bit weights that have master weights.

A gradient has its weight's dtype until a second one is added to it, so a step of one micro-batch
needs no more memory. Gradients always travel in their weight's dtype.
"""

import weakref

from torch import Tensor
from torch.optim import Optimizer

from shardq8._compat import fsdp_private
from shardq8.optim.shard_set import ShardSet
from shardq8.parallel import host
from shardq8.parallel.fsdp.rows import RowSplit
from shardq8.parallel.fsdp.tensors import IS_ZEROED
from shardq8.parallel.fsdp.units import Weight
from shardq8.parallel.unconverted import params_of


class Fp32Sums:
    """Knows from a model's optimizers which of its weights have gradients that add up in fp32."""

    def __init__(self, split: RowSplit) -> None:
        self._split = split
        self._optimizers: weakref.WeakKeyDictionary[ShardSet | Optimizer, None]
        self._optimizers = weakref.WeakKeyDictionary()
        self._by_id: dict[int, bool] | None = None
        """For each parameter's id, whether it has master weights in this backward pass."""
        self.host_bytes = host.Bytes(0, 0, 0)
        """What this rank needs of the host, if its weights are offloaded."""
        self._reserved_bytes = 0

    def follow(self, optimizer: ShardSet | Optimizer) -> None:
        """Notes an optimizer of the model. If two have one parameter, the later one counts."""
        self._optimizers.pop(optimizer, None)
        self._optimizers[optimizer] = None

    def after_backward(self) -> None:
        self._by_id = None

    def covers(self, weight: Weight) -> bool:
        if weight.rows.itemsize != 2:
            return False
        if self._by_id is None:
            self._by_id = {}
            for optimizer in self._optimizers:
                self._by_id |= _with_master_weights(optimizer)
        return self._by_id.get(id(weight.param), False)

    def prepare_to_add(self, weight: Weight, stored: Tensor | None) -> bool:
        """Returns whether the stored gradient must widen to fp32 before another is added to it."""
        if stored is None:
            return False
        rows = fsdp_private.rows_in(stored)
        if vars(rows).pop(IS_ZEROED, False) or rows.itemsize != 2 or not self.covers(weight):
            return False
        self._reserve_host_memory()
        fsdp_private.allow_any_gradient_dtype(weight.param)
        return True

    def _reserve_host_memory(self) -> None:
        """Set-up cannot know whether a job accumulates, so the first sum checks the host again."""
        bus, more = self._split.bus, self.host_bytes.for_fp32_sums - self._reserved_bytes
        if bus is not None and more > 0:
            host.require_memory(self.host_bytes, self._split.world.size, accumulates=True)
            bus.slabs.expect(more)
            self._reserved_bytes += more


def _with_master_weights(optimizer: ShardSet | Optimizer) -> dict[int, bool]:
    if not isinstance(optimizer, ShardSet):  # its own code may not take mixed dtypes
        return dict.fromkeys(map(id, params_of(optimizer)), False)
    groups = optimizer.groups()
    return {id(param): group["master_weights"] for group in groups for param in group["params"]}
