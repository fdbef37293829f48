"""The bases of the modules that `shard` returns. Each has `.module` and `no_sync()`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from shardq8._compat import old_pickles, torch_private
from shardq8.comm.group import Group, device_of
from shardq8.parallel.broadcast import BROADCAST_BYTES, broadcast_tensors


class EvenInputs:
    def join(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError(
            "Every rank must take every step, since each updates its part of the weights, so "
            "join() cannot work. Give the ranks equally many batches, as DistributedSampler does."
        )

    join_hook = join


class LocalModel(EvenInputs, nn.DataParallel[nn.Module]):
    """Stage 1 in a single process, where there is nothing to reduce.

    Libraries unwrap a model only if its class is one of torch's wrappers. A DataParallel without
    devices just calls its module, so this is one.
    """

    device_ids = []  # noqa: RUF012

    def __init__(self, module: nn.Module, inputs_to: torch.device | None) -> None:
        nn.Module.__init__(self)  # DataParallel's constructor would take every GPU
        self.module, self._inputs_to = module, inputs_to

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(old_pickles.completed("LocalModel", state))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        # After `cpu()` they stay. torch.compile cannot trace a look at stage 3's parameters.
        if self._inputs_to is not None and (
            torch.compiler.is_compiling() or device_of(self.module)
        ):
            args, kwargs = torch_private.moved_as_by_ddp((args, kwargs), self._inputs_to)
        return self.module(*args, **kwargs)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        yield


class WithoutDdp(LocalModel):
    """Does what DDP does for buffers: each pass starts with those of rank 0."""

    def __init__(
        self, module: nn.Module, group: Group, inputs_to: torch.device | None, shares: bool
    ) -> None:
        super().__init__(module, inputs_to)
        self._group, self._shares_buffers = group, shares
        self._buffers_may_differ = False

    def buffers_to_share(self) -> list[torch.Tensor]:
        """Returns the buffers that the next forward pass will broadcast."""
        will_share = self._shares_buffers and self._buffers_may_differ
        return shared_buffers(self.module) if will_share else []

    def _share_buffers(self, will_reduce: bool) -> None:
        if self._shares_buffers and self._buffers_may_differ:
            self._broadcast(self.module.named_buffers())
        self._buffers_may_differ = torch.is_grad_enabled() and will_reduce

    def _broadcast(self, named: Iterator[tuple[str, torch.Tensor]]) -> None:
        ignored = torch_private.names_ignored_by_ddp(self.module)
        tensors = (tensor for name, tensor in named if name not in ignored)
        broadcast_tensors(tensors, self._group, BROADCAST_BYTES)


def shared_buffers(module: nn.Module) -> list[torch.Tensor]:
    ignored = torch_private.names_ignored_by_ddp(module)
    return [buffer for name, buffer in module.named_buffers() if name not in ignored]


def unwrapped(model: nn.Module) -> nn.Module:
    """Returns the user's own module, whose names a checkpoint uses."""
    model = torch_private.uncompiled(model)
    if isinstance(model, LocalModel | DistributedDataParallel):
        return unwrapped(model.module)
    return model
