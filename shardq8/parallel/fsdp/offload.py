"""`offload="all"`: the rows and their gradients live on the host, and units stream through the GPU.

FSDP2 still gathers and reduces. The copies are ours, since its own offload policy pins each tensor
by itself, waits for the GPU at each gradient that it accumulates, and on one rank overlaps nothing.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardq8._compat import fsdp_private
from shardq8.optim import pinned


class Bus:
    """One model's copies between host and GPU. Each direction has a stream of its own."""

    def __init__(self, gpu: torch.device, streams: fsdp_private.Streams | None, size: int) -> None:
        """`size` is the bytes of this rank's weights and gradients. One rank has no `streams`."""
        self.gpu, self.slabs = gpu, pinned.Slabs(gpu, size)
        self.inbound = streams.copy_in_stream if streams else torch.cuda.Stream(gpu)
        self._outbound = torch.cuda.Stream(gpu)
        self._reducing = streams.reducing_streams if streams else []
        self._busy: set[Any] = set()
        self._leaving: tuple[Any, list[Tensor]] | None = None
        """The latest gradients that were sent, and the event after which they may be freed."""
        pinned.wait_before_freeing(self, gpu)

    def upload(self, rows: Sequence[Tensor]) -> list[Tensor]:
        """Returns copies on the GPU, which belong to the `inbound` stream."""
        self._busy.add(self.inbound)
        with torch.cuda.stream(self.inbound):
            return [each.to(self.gpu, non_blocking=True) for each in rows]

    def download(
        self, means: list[Tensor], targets: Sequence[Tensor], adds: Sequence[bool]
    ) -> None:
        """Copies gradients to the host. One that accumulates is added on the GPU, with no wait."""
        makers = [torch.cuda.current_stream(self.gpu), *self._reducing]
        for stream in makers:
            self._outbound.wait_stream(stream)
            if self._leaving:
                stream.wait_event(self._leaving[0])
        self._busy.add(self._outbound)
        with torch.cuda.stream(self._outbound):
            for mean, target, add in zip(means, targets, adds, strict=True):
                total = target.to(self.gpu, non_blocking=True).add_(mean) if add else mean
                target.copy_(total, non_blocking=True)
        self._leaving = self._outbound.record_event(), means

    def wait(self) -> None:
        """Makes the host wait for all copies, as it must before it uses rows or gradients."""
        while self._busy:
            self._busy.pop().synchronize()
        self._leaving = None


class HostCarrier:
    """Does what `fsdp_private.Carrier` does, for a unit whose rows are on the host."""

    def __init__(self, bus: Bus, inner: fsdp_private.Carrier | None, params: Sequence[Any]) -> None:
        """On one rank there is no `inner` carrier, since the rows are the whole weights."""
        self._bus, self._inner, self._params = bus, inner, params
        self._uploaded: list[Tensor] = []
        self._dtypes: Sequence[torch.dtype | None] = ()
        self._gradients: dict[int, tuple[Tensor, weakref.ref[Tensor]]] = {}
        """Each weight's pinned memory for its gradient, and the alias that was last given out."""

    def point_at(self, index: int, rows: Tensor) -> None:
        """Does nothing, since each gather looks the rows up."""

    def start_gather(self, dtypes: Sequence[torch.dtype | None], in_backward: bool) -> None:
        rows = list(map(fsdp_private.rows_in, self._params))
        if self._inner is None:
            self._uploaded, self._dtypes = self._bus.upload(rows), dtypes
        else:
            padded = self._bus.upload(self._inner.with_padding(rows))
            self._inner.start_gather(dtypes, in_backward, padded)

    def finish_gather(self) -> list[Tensor]:
        if self._inner is not None:
            return self._inner.finish_gather()
        # Copying once more lets the next upload reuse this memory. With `record_stream` instead,
        # a host that runs ahead would allocate for the whole model.
        current, uploaded, self._uploaded = torch.cuda.current_stream(), self._uploaded, []
        current.wait_stream(self._bus.inbound)
        pairs = zip(uploaded, self._dtypes, strict=True)
        wholes = [each.to(dtype or each.dtype, copy=True) for each, dtype in pairs]
        self._bus.inbound.wait_stream(current)
        return wholes

    def reduce(self, wholes: dict[int, Tensor], earlier: Sequence[Any]) -> list[Any]:
        indices = list(wholes)
        if self._inner is None:
            means = [wholes.pop(index) for index in indices]
        else:
            means = list(
                map(fsdp_private.rows_in, self._inner.reduce(wholes, [None] * len(wholes)))
            )
        pairs = zip(indices, earlier, strict=True)
        grads = [self._new_gradient(index) if grad is None else grad for index, grad in pairs]
        targets = list(map(fsdp_private.rows_in, grads))
        self._bus.download(means, targets, [grad is not None for grad in earlier])
        return grads

    def _new_gradient(self, index: int) -> Any:
        """Reuses the last one's memory, unless the user has kept that gradient."""
        param, last = self._params[index], self._gradients.get(index)
        is_free = last is not None and last[1]() is None
        memory = last[0] if last and is_free else empty_rows(self._bus, fsdp_private.rows_in(param))
        rows = memory.data
        self._gradients[index] = memory, weakref.ref(rows)
        return param.with_rows(rows)


def empty_rows(bus: Bus, like: Tensor, most_rows: int = 0) -> Tensor:
    """Returns pinned memory for rows like these. Zeros follow it, up to `most_rows` rows."""
    memory = bus.slabs.empty((max(most_rows, len(like)), *like.shape[1:]), like.dtype)
    memory[len(like) :].zero_()
    return memory[: len(like)].data
