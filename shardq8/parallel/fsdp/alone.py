"""Stage 3 on one device, where nothing is sharded."""

import weakref

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from shardq8._compat import fsdp_private
from shardq8.comm.hybrid import Groups
from shardq8.config import Config
from shardq8.optim.shard_set import ShardSet
from shardq8.optim.update.updater import Updater
from shardq8.parallel.hooks import on_each_gradient
from shardq8.parallel.zero1.engine import Zero1Engine


class AloneEngine(Zero1Engine):
    """Runs as stage 1, but keeps stage 3's promise to sum in fp32 under `master_weights`."""

    def __init__(self, module: nn.Module, config: Config, groups: Groups) -> None:
        super().__init__(module, config, groups)
        self._since_step: dict[int, weakref.ref[Tensor]] = {}
        """By the id of its parameter, each gradient that has come since the last step."""
        self._hooks: list[RemovableHandle] = []

    def adopt(self, shard_set: ShardSet) -> None:
        super().adopt(shard_set)
        corrected = [shard.param for shard in shard_set.plan().shards if shard.corrected]
        self._hooks += on_each_gradient(corrected, self._on_gradient)

    def _on_gradient(self, param: Tensor) -> None:
        if (grad := param.grad) is None or grad.dtype == torch.float32:
            return
        earlier = self._since_step.get(id(param))
        if earlier is not None and earlier() is grad:
            fsdp_private.allow_any_gradient_dtype(param)
            param.grad = grad.float()
        else:
            self._since_step[id(param)] = weakref.ref(grad)

    def step(self, updater: Updater) -> None:
        super().step(updater)
        self._since_step.clear()

    def release(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        super().release()
