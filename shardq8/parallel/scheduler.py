"""Overlaps collectives with other work, in an order that is the same on every rank."""

from collections import deque
from collections.abc import Generator, Iterable
from typing import NamedTuple, TypeVar

from torch import Tensor

_Result = TypeVar("_Result")
Collectives = Generator[None, None, _Result]
"""Our one asynchronous form. It yields after issuing a collective, and awaits it when resumed.

Its locals live on while it is suspended, so it deletes those that hold memory before it yields.
"""


class Operation(NamedTuple):
    kind: str
    most_in_flight: int
    """How many of its kind may be under way at once, which bounds their buffers."""
    collectives: Collectives[object]
    overwrites: Iterable[Tensor] = ()


class Scheduler:
    """Finishes the oldest collective only when the next one needs its room, or at the end.

    So the order of all that happens follows from the order of the operations, and not from when a
    rank adds them.
    """

    def __init__(self) -> None:
        self._queued: deque[Operation] = deque()
        self._follow_ups: deque[Operation] = deque()
        self._in_flight: deque[tuple[Operation, int | None]] = deque()
        """Each with the tick at which its latest collective was issued."""

    @property
    def has_unsent(self) -> bool:
        return bool(self._follow_ups or self._queued)

    def add(self, operation: Operation) -> None:
        self._queued.append(operation)

    def follow_with(self, operation: Operation) -> None:
        """Adds an operation that another one leads to. It goes ahead of those from `add`."""
        self._follow_ups.append(operation)

    def send(self, tick: int | None = None) -> None:
        """Starts the waiting operations, and finishes older ones to make room for them.

        `tick` counts the gradients of a backward pass. If making room means awaiting a collective
        from this same tick, which nothing has overlapped yet, the rest is left for a later call.
        """
        while waiting := self._follow_ups or self._queued:
            kind, most_in_flight = waiting[0][:2]
            if [each.kind for each, _ in self._in_flight].count(kind) < most_in_flight:
                self._advance(waiting.popleft(), tick)
            elif tick is not None and self._in_flight[0][1] == tick and most_in_flight > 1:
                return
            else:
                self._advance(self._in_flight.popleft()[0], tick)

    def drain(self) -> None:
        self.send()
        while self._in_flight:
            self._advance(self._in_flight.popleft()[0])
            self.send()

    def abandon(self, keeps_weights: bool = False) -> None:
        """Finishes what has left, and starts nothing more. It can undo what that overwrites."""
        while self._in_flight:
            operation, _ = self._in_flight.popleft()
            kept = [(each, each.clone()) for each in operation.overwrites if keeps_weights]
            self._advance(operation)
            for tensor, values in kept:
                tensor.data.copy_(values)
        self.forget()

    def forget(self) -> None:
        for operations in (self._queued, self._follow_ups, self._in_flight):
            operations.clear()

    def _advance(self, operation: Operation, tick: int | None = None) -> None:
        if next(operation.collectives, _DONE) is not _DONE:
            self._in_flight.append((operation, tick))


_DONE = object()
