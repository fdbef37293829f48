"""The module that `shard` returns at stage 3."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from shardq8 import _torch_private
from shardq8.distributed.fsdp.layout import FsdpLayout
from shardq8.distributed.wrappers import WithoutDdp


class Stage3Model(WithoutDdp):
    def __init__(self, layout: FsdpLayout, shares_buffers: bool) -> None:
        super().__init__(layout, None, shares_buffers)  # FSDP2 moves the inputs
        self._layout, self._reduces = layout, True

    @_torch_private.eager
    def _before_forward(self) -> None:
        self._share_buffers(self._reduces)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        self._before_forward()
        return self._layout.run(self.module, *args, **kwargs)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Backward passes inside keep whole local gradients: fewer bytes sent, more held."""
        before, self._reduces = self._reduces, False
        self._layout.root.set_requires_gradient_sync(False)
        try:
            yield
        finally:
            self._reduces = before
            self._layout.root.set_requires_gradient_sync(before)
