"""Makes sure that all ranks issue the same collectives, although each runs the user's own code.

Every collective of stage 3 is first announced here as an event. While a step repeats the events of
an earlier one, that is a comparison on the host and nothing more. Otherwise the ranks meet through
the store and compare their events. Where those differ, a rank takes part in the others' gathers and
reductions until its own event is due. What cannot be served that way is refused.
"""

import enum
import itertools
import json
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

import torch.distributed as dist

from shardq8._text import printable
from shardq8.comm.group import Group
from shardq8.errors import LoneCallError

_MOST_EVENTS, _MOST_CYCLES = 1 << 17, 16
_MEETING = "a model or weight that stage 3 has sharded"
ALLOW_DIFFERENCES = (
    " If the ranks run different layers on purpose, pass find_unused_parameters=True."
)
_WAY_OUT_IN_TRAINING = (
    "At stage 3 a rank needs the others to gather its weights. So all ranks must run backward, "
    "freeze the same parameters, and make no collective of their own while another is in the model."
)
_WAY_OUT_OUTSIDE = (
    "At stage 3 a rank holds only part of each weight. Move the call out of any block such as "
    "`if rank == 0:`, or put that block inside `with shardq8.gathered(model):` on every rank."
)


class Kind(enum.IntEnum):
    """Where the ranks' events differ, they are served in this order."""

    GATHER_WITHOUT_GRAD = 0
    GATHER = 1
    GATHER_WITHOUT_REDUCING = 2
    """A gather in a backward pass that reduces nothing, as that of `autograd.grad`."""
    GATHER_IN_BACKWARD = 3
    REDUCE = 4
    END_OF_BACKWARD = 5
    FETCH = 6
    """One weight is gathered by itself."""
    OTHER = 7
    """Any other collective, whose tensors only the caller knows."""
    IDLE = 8
    """The rank has finished, and stays to serve the others."""


BACKWARD_GATHERS = {Kind.GATHER_WITHOUT_REDUCING, Kind.GATHER_IN_BACKWARD}
_GATHERS = {Kind.GATHER_WITHOUT_GRAD, Kind.GATHER, *BACKWARD_GATHERS}
_IN_BACKWARD = {Kind.GATHER_IN_BACKWARD, Kind.REDUCE, Kind.END_OF_BACKWARD}
_IN_TRAINING = {Kind.GATHER, Kind.GATHER_WITHOUT_REDUCING, *_IN_BACKWARD}


class Event(NamedTuple):
    kind: int
    description: str
    unit: int = 0
    """The unit's number. For IDLE, how deeply the wait is nested."""
    detail: str = ""

    @property
    def priority(self) -> tuple[int, int, int, str]:
        """Sorts events as a pass through the model would, so ranks that skip a unit catch up."""
        if self.kind in (Kind.GATHER_IN_BACKWARD, Kind.REDUCE):
            return Kind.GATHER_IN_BACKWARD, -self.unit, self.kind, self.detail
        descends = self.kind in (Kind.IDLE, Kind.GATHER_WITHOUT_REDUCING)
        return self.kind, -self.unit if descends else self.unit, 0, self.detail

    def can_serve(self, other: "Event") -> bool:
        """Whether a rank that waits at this event may take part in the other."""
        if other == self or other.kind == Kind.GATHER_WITHOUT_GRAD:
            return True
        if other.kind in _GATHERS:
            return self.kind not in (Kind.FETCH, Kind.OTHER)
        if other.kind == Kind.REDUCE:
            return self.kind in _IN_BACKWARD
        return self.kind == Kind.IDLE and other.kind in (Kind.FETCH, Kind.IDLE)


class Server(Protocol):
    def serve(self, event: Event) -> None:
        """Issues the collective of another rank's event."""

    def note_that_ranks_differ(self) -> None:
        """Notes that the ranks have trained different layers, and so may again in any step."""


_COMPUTATION = Event(Kind.OTHER, "an update of sharded weights, gradients or their copies")

Cycle = tuple[Event, ...]
"""The events between two steps of an optimizer."""

_itineraries: "weakref.WeakKeyDictionary[Any, Itinerary]" = weakref.WeakKeyDictionary()


def require_connection() -> None:
    if not dist.is_initialized():
        raise RuntimeError(
            "The process group has been destroyed, and at stage 3 this rank holds only part of "
            "each weight. Before that, make a deepcopy inside `with shardq8.gathered(model):`."
        )


class Itinerary:
    """The order of the collectives of a process group, which all its sharded models share."""

    def __init__(self, world: Group) -> None:
        self._world = world
        self._servers: weakref.WeakValueDictionary[int, Server] = weakref.WeakValueDictionary()
        self._numbers = itertools.count()
        self._count = self._idle_depth = self._computations = 0
        self._events: list[Event] = []
        self._is_regular = True
        """Whether the next cycle may be taken to repeat this one."""
        self._expected: Cycle = ()
        self._previous: Cycle = ()
        self._seen_after: dict[Cycle, Cycle] = {}
        self._usual_after: dict[Cycle, Cycle] = {}

    @staticmethod
    def of(world: Group) -> "Itinerary":
        if world.size == 1:
            return Itinerary(world)
        main = world.handle or dist.group.WORLD
        if main not in _itineraries:
            _itineraries[main] = Itinerary(world)
        return _itineraries[main]

    def new_number(self) -> int:
        return next(self._numbers)

    def register(self, number: int, server: Server) -> None:
        self._servers[number] = server

    def expect_nothing(self) -> None:
        """Makes the ranks meet at every event until the next step. Call it on every rank."""
        self._expected, self._is_regular = (), False

    def end_cycle(self) -> None:
        """Learns from the events since the last step which to expect before the next one."""
        if not self._events and self._is_regular:
            return
        cycle = tuple(self._events) if self._is_regular else ()
        if len(self._seen_after) > _MOST_CYCLES:
            self._seen_after, self._usual_after = {}, {}
        if cycle and self._seen_after.get(self._previous) == cycle:
            self._usual_after[self._previous] = cycle
        self._seen_after[self._previous] = self._previous = cycle
        self._expected = self._usual_after.get(cycle, cycle)
        self._events, self._is_regular = [], True

    def note_computation(self) -> None:
        """Notes arithmetic on rows, which sends nothing but is right only if every rank does it.

        Consecutive operations are one event. Their number is compared whenever the ranks meet.
        """
        if not (self._events and self._events[-1] is _COMPUTATION):
            self.announce(_COMPUTATION)
        self._computations += 1

    def announce(self, event: Event) -> None:
        """Returns when all ranks are about to issue this event's collective."""
        if self._world.size == 1:
            return
        require_connection()
        at = len(self._events)
        if at >= len(self._expected) or self._expected[at] != event:
            self._agree_on(event)
            self._expected = ()
        self._count += 1
        if at < _MOST_EVENTS:
            self._events.append(event)
        else:
            self._is_regular = False

    @contextmanager
    def serving_afterwards(self, description: str) -> Iterator[None]:
        """Lets the ranks gather different weights inside. Each serves the others until all end."""
        count, before = self._count, (self._expected, self._is_regular)
        self.expect_nothing()
        self._idle_depth += 1
        try:
            yield
            self.serve_until_all_are_here(description, self._idle_depth)
        except LoneCallError:
            if count == self._count:  # the other ranks never came here
                self._expected, self._is_regular = before
            raise
        finally:
            self._idle_depth -= 1

    def serve_until_all_are_here(self, description: str, depth: int) -> None:
        """Joins the other ranks' gathers until all wait here. Those at greater depth go first."""
        self.announce(Event(Kind.IDLE, f"the end of {description}", depth))

    def _agree_on(self, own: Event) -> None:
        while True:
            events = self._everyones(own)
            if all(event == own for event in events):
                return
            self.expect_nothing()
            first = min(events, key=lambda event: event.priority)
            unable = [event for event in events if not event.can_serve(first)]
            if unable:
                # Those at fault leave, and the others may yet go on if that error is caught.
                at_fault = [e for e in events if e.kind in (Kind.FETCH, Kind.OTHER)] or unable
                if own in at_fault:
                    rank = next(rank for rank, event in enumerate(events) if event != own)
                    raise self._refusal(own, f"rank {rank} came to {events[rank].description}")
                continue
            if sum(event.kind in _IN_TRAINING for event in set(events)) > 1:
                self._servers[first.unit].note_that_ranks_differ()
            if first == own:
                return
            if first.kind != Kind.IDLE:
                self._servers[first.unit].serve(first)
            self._count += 1

    def _everyones(self, own: Event) -> Sequence[Event]:
        try:
            notes = self._world.meet(_MEETING, json.dumps([self._count, self._computations, *own]))
        except LoneCallError as error:
            raise self._refusal(own, error.others) from None
        read = {note: json.loads(note) for note in set(notes)}
        for rank, note in enumerate(notes):
            if read[note][0] != self._count:
                raise self._refusal(own, f"rank {rank} has taken another way through the model")
        self._computations = 0
        if len({each[1] for each in read.values()}) > 1:
            others = "the ranks have made different numbers of them"
            raise self._refusal(_COMPUTATION, others)
        return [Event(*read[note][2:]) for note in notes]

    def _refusal(self, own: Event, others: str) -> LoneCallError:
        way_out = _WAY_OUT_IN_TRAINING if own.kind in _IN_BACKWARD else _WAY_OUT_OUTSIDE
        if own.kind in _GATHERS | _IN_BACKWARD:
            way_out += ALLOW_DIFFERENCES
        return LoneCallError(
            printable(own.description), self._world.rank, printable(others), way_out
        )
