"""The module that `shard` returns at stage 3."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from shardq8._compat import torch_private
from shardq8.config import Config
from shardq8.parallel.fsdp.forward import Forward
from shardq8.parallel.wrappers import WithoutDdp


class Stage3Model(WithoutDdp):
    def __init__(self, module: nn.Module, config: Config, passes: Forward) -> None:
        super().__init__(module, passes.split.world, None, config.shares_buffers_each_pass)
        self._passes = passes

    @torch_private.eager
    def _before_forward(self) -> None:
        backward, device = self._passes.backward, self._passes.split.device
        is_on_a_gpu = device.type != "cpu" and not self._passes.has_left_its_device
        self._inputs_to = device if is_on_a_gpu else None
        if torch.is_grad_enabled():
            backward.forward_synced = backward.syncs
        self._share_buffers(backward.syncs)

    def _broadcast(self, named: Iterator[tuple[str, Tensor]]) -> None:
        if buffers := list(named):
            self._passes.split.announce("the model's forward pass")
            super()._broadcast(iter(buffers))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        self._before_forward()
        with self._passes.running():
            return super().forward(*args, **kwargs)

    def no_sync(self) -> AbstractContextManager[None]:  # type: ignore[override]
        """Backward passes inside keep whole local gradients: fewer bytes sent, more held."""
        return self._passes.backward.no_sync()

    def __getstate__(self) -> NoReturn:
        raise RuntimeError(
            "A stage 3 model cannot be copied or pickled. Copy its .module, which gives a sharded "
            "copy, or a whole one inside `with shardq8.gathered(model):`."
        )
