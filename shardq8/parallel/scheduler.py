"""Collectives that overlap other work, in an order that is the same on every rank."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

Start = Callable[[], Callable[[], object]]
"""Issues a collective, and returns the way to finish it."""

Stages = Iterator[None]
"""It yields after issuing each collective, and awaits that one when it is resumed."""


class Job(NamedTuple):
    kind: str
    most_in_flight: int
    """Of its kind. That bounds the buffers."""
    start: Start


class _Flight(NamedTuple):
    kind: str
    finish: Callable[[], object]
    left_at: int | None


class Pipeline:
    """The oldest collective is finished only when the next needs its room, or at the end.

    So the order of all that happens follows from the order of the jobs, and not from when a rank
    adds them.
    """

    def __init__(self) -> None:
        self._queued: deque[Job] = deque()
        self._due: deque[Job] = deque()
        self._in_flight: deque[_Flight] = deque()
        self._now: int | None = None

    @property
    def has_jobs(self) -> bool:
        return bool(self._due or self._queued)

    def add(self, job: Job) -> None:
        self._queued.append(job)

    def follow_with(self, job: Job) -> None:
        """For the finish of another job. It goes ahead of those that were added."""
        self._due.append(job)

    def follow_with_stages(
        self, kind: str, most_in_flight: int, stages: Stages, at_end: Callable[[], None]
    ) -> None:
        """Once it has begun, each of its collectives takes the room of the one before."""

        def advance() -> None:
            if next(stages, True):
                at_end()
            else:
                self._in_flight.append(_Flight(kind, advance, self._now))

        def start() -> Callable[[], None]:
            next(stages)
            return advance

        self.follow_with(Job(kind, most_in_flight, start))

    def send(self, now: int | None = None) -> None:
        """With a time, a GPU is never made to wait for a collective that left at that time."""
        self._now = now
        while jobs := self._due or self._queued:
            kind, most_in_flight = jobs[0][:2]
            if sum(flight.kind == kind for flight in self._in_flight) < most_in_flight:
                self._in_flight.append(_Flight(kind, jobs.popleft().start(), now))
            elif now is not None and self._in_flight[0].left_at == now and most_in_flight > 1:
                return
            else:
                self._in_flight.popleft().finish()

    def drain(self) -> None:
        self.send()
        while self._in_flight:
            self._in_flight.popleft().finish()
            self.send()

    def abandon(self) -> None:
        """Finishes what has left, and starts nothing more."""
        while self._in_flight:
            self._in_flight.popleft().finish()
        self._queued.clear()
        self._due.clear()
