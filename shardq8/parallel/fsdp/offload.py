"""`offload="all"`: the rows and their gradients live on the host, and units stream through the GPU.

FSDP2 still gathers and reduces. The copies are ours, since its own offload policy pins each tensor
by itself, waits for the GPU at each gradient that it accumulates, and on one rank overlaps nothing.
"""

import weakref
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from shardq8._compat import fsdp_private
from shardq8.kernels.cuda import runtime
from shardq8.optim import background, pinned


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
        refuse_capture()
        background.wait_for(rows)
        self._busy.add(self.inbound)
        with torch.cuda.stream(self.inbound):
            return [each.to(self.gpu, non_blocking=True) for each in rows]

    def download(
        self, means: list[Tensor], targets: Sequence[Tensor], earlier: Sequence[Tensor | None]
    ) -> None:
        """Copies gradients to the host. Each is added to its `earlier` sum on the GPU first."""
        makers = [torch.cuda.current_stream(self.gpu), *self._reducing]
        for stream in makers:
            self._outbound.wait_stream(stream)
            if self._leaving:
                stream.wait_event(self._leaving[0])
        self._busy.add(self._outbound)
        with torch.cuda.stream(self._outbound):
            for mean, target, before in zip(means, targets, earlier, strict=True):
                total = mean
                if before is not None:
                    total = before.to(self.gpu, non_blocking=True).to(target.dtype).add_(mean)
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
        self._gradients: dict[int, tuple[pinned.Span, weakref.ref[Tensor]]] = {}
        """Each weight's pinned memory for its gradient, and the rows that were last put there."""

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

    def reduce(
        self, wholes: dict[int, Tensor], earlier: Sequence[Any], widening: Collection[int] = ()
    ) -> list[Any]:
        background.wait()  # a step holds all of its gradients until it ends
        indices = list(wholes)
        if self._inner is None:
            means = [wholes.pop(index) for index in indices]
        else:
            means = list(
                map(fsdp_private.rows_in, self._inner.reduce(wholes, [None] * len(wholes)))
            )
        grads, sums = [], []
        for index, grad in zip(indices, earlier, strict=True):
            sums.append(None if grad is None else fsdp_private.rows_in(grad).detach())
            if grad is None:
                param = self._params[index]
                grad = param.with_rows(self._rows_for_gradient(index, param.dtype))
            elif index in widening:
                # Now only a user's alias can still hold the old rows, and stop their reuse.
                fsdp_private.replace_rows(grad, fsdp_private.rows_in(grad).detach())
                fsdp_private.widen_rows(grad, self._rows_for_gradient(index, torch.float32))
            grads.append(grad)
        self._bus.download(means, list(map(fsdp_private.rows_in, grads)), sums)
        return grads

    def _rows_for_gradient(self, index: int, dtype: torch.dtype) -> Tensor:
        """Reuses the memory of the weight's last gradient, unless the user has kept that.

        One stream reads and writes all of this memory in order, so an fp32 sum may overwrite the
        16-bit gradients that came before it.
        """
        shape, last = fsdp_private.rows_in(self._params[index]).shape, self._gradients.get(index)
        if not (size := shape.numel() * dtype.itemsize):
            return self._bus.slabs.empty(shape, dtype)
        span = last[0] if last and last[1]() is None else None
        if span is None or len(span) < size:
            span = self._bus.slabs.cut(size, instead_of=span)
        rows = span.tensor(shape, dtype)
        self._gradients[index] = span, weakref.ref(rows)
        return rows


def refuse_capture() -> None:
    if runtime.is_capturing():
        raise RuntimeError(
            'A CUDA graph cannot capture a pass or a step under offload="all", since a replay '
            "would neither run the host's step nor wait for it. Train without the graph."
        )


def empty_rows(bus: Bus, like: Tensor, most_rows: int = 0) -> Tensor:
    """Returns pinned memory for rows like these. Zeros follow it, up to `most_rows` rows."""
    memory = bus.slabs.empty((max(most_rows, len(like)), *like.shape[1:]), like.dtype)
    memory[len(like) :].zero_()
    return memory[: len(like)].data
