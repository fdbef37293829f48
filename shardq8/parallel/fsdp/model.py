"""The module that `shard` returns at stage 3."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import torch

from shardq8._compat import torch_private
from shardq8.parallel.fsdp.engine import FsdpEngine
from shardq8.parallel.wrappers import WithoutDdp


class Stage3Model(WithoutDdp):
    def __init__(self, engine: FsdpEngine, shares_buffers: bool) -> None:
        inputs_to = None if engine.device.type == "cpu" else engine.device
        super().__init__(engine, inputs_to, shares_buffers)
        self._engine = engine

    @torch_private.eager
    def _before_forward(self) -> None:
        backward = self._engine.backward
        if torch.is_grad_enabled():
            backward.forward_synced = backward.syncs
        self._share_buffers(backward.syncs)

    def _broadcast(self, named: Iterator[tuple[str, torch.Tensor]]) -> None:
        if buffers := list(named):
            self._engine.split.announce("the model's forward pass")
            super()._broadcast(iter(buffers))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        self._before_forward()
        with self._engine.running():
            return super().forward(*args, **kwargs)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Backward passes inside keep whole local gradients: fewer bytes sent, more held."""
        backward = self._engine.backward
        before, backward.syncs, backward.forward_synced = backward.syncs, False, False
        try:
            yield
        finally:
            backward.syncs = before

    def __getstate__(self) -> NoReturn:
        raise RuntimeError(
            "A stage 3 model cannot be copied or pickled. Copy its .module, which gives a sharded "
            "copy, or a whole one inside `with shardq8.gathered(model):`."
        )
