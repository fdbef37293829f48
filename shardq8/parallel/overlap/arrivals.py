"""Starts the gathers of a bucket, and waits for them later.

Every collective is issued inside `step()`, so waiting is each rank's own affair. One rank may read
a weight by itself, and the user's collectives may come at any point.
"""

import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from shardq8 import _interrupts
from shardq8._compat import torch_private
from shardq8.parallel.buckets import Bucket
from shardq8.parallel.scheduler import Collectives, Operation, Scheduler


class Arrival(ABC):
    """The new weights of one bucket, which may not be there yet."""

    def __init__(self, bucket: Bucket) -> None:
        self.params: Sequence[Tensor] = list(bucket.members.values())

    @abstractmethod
    def wait(self) -> None:
        """Makes the weights safe to use from here on, on the current stream."""

    def finish(self) -> None:
        """Also makes them safe on the stream that took the step, and on those that follow it."""
        self.wait()

    def also_order(self, stream: torch.Stream) -> None:  # noqa: B027
        """Adds a stream to those for which `finish` makes them safe."""

    def is_over(self) -> bool:
        """After `wait`, whether they are safe on every stream."""
        return True

    def block(self) -> None:
        """Stops the host until they are safe on every stream."""
        self.wait()


class OnHost(Arrival):
    """gloo's threads carry the bytes, and whoever waits first puts them in their place."""

    def __init__(self, bucket: Bucket) -> None:
        super().__init__(bucket)
        self._lock = threading.RLock()
        self._failure: Exception | None = None
        self._gathers = bucket.gathers()
        for gather in self._gathers:
            next(gather)

    def wait(self) -> None:
        if self._gathers:
            with self._lock, _interrupts.deferred():
                self._complete()
        if self._failure is not None:
            raise RuntimeError(
                "The weights of the last step did not arrive from the other ranks, so they are "
                "partly old. Resume from the last checkpoint."
            ) from self._failure

    def _complete(self) -> None:
        try:
            with torch_private.without_overrides(), torch.no_grad():
                for gather in self._gathers:
                    next(gather, None)
        except Exception as error:
            self._failure = error
        self._gathers = []


class OnStream(Arrival):
    """A side stream has all of the work queued, and records an event at its end."""

    def __init__(self, bucket: Bucket, home: torch.Stream) -> None:
        super().__init__(bucket)
        self.event, self._home = torch.Event(home.device), home
        self._ordered: set[torch.Stream] = set()
        self._at_finish = [home]

    def wait(self) -> None:
        self._order(torch.accelerator.current_stream(self._home.device_index))

    def finish(self) -> None:
        self.wait()
        while self._at_finish:
            self._order(self._at_finish.pop())

    def also_order(self, stream: torch.Stream) -> None:
        self._at_finish.append(stream)

    def is_over(self) -> bool:
        return self.event.query()

    def block(self) -> None:
        self.event.synchronize()

    def _order(self, stream: torch.Stream) -> None:
        if stream not in self._ordered:
            self.event.wait(stream)
            self._ordered.add(stream)


class SideStream:
    """Packs, gathers and unpacks beside the forward pass, in as few buffers as a plain step has."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.Stream(device, priority=-1)  # the forward pass must not starve it
        self._scheduler = Scheduler()

    def send(self, bucket: Bucket) -> Arrival:
        """Call it once the bucket's update is queued on the current stream."""
        home = torch.accelerator.current_stream(self._stream.device_index)
        arrival = OnStream(bucket, home)
        for wire in bucket.wires:
            wire.before_side_stream()
        self._stream.wait_stream(home)
        with self._stream:
            for gather in bucket.gathers():
                recorded = self._recording(gather, arrival.event)
                self._scheduler.add(Operation("gather", bucket.most_in_flight, recorded))
            self._scheduler.send()
        return arrival

    def drain(self) -> None:
        """Queues what is left. Only then do all arrivals have their events."""
        with self._stream:
            self._scheduler.drain()

    def abandon(self) -> None:
        """After a failure, keeps the gathers from landing on the weights that a load restores."""
        with self._stream:
            self._scheduler.abandon()
        torch.accelerator.current_stream(self._stream.device_index).wait_stream(self._stream)

    def _recording(self, gather: Collectives[None], event: torch.Event) -> Collectives[None]:
        yield from gather
        event.record(self._stream)
