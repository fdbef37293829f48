"""Gives times to a log's entries, on a machine that is described by its bandwidths.

Each stream has a clock. Work starts at the latest of the host's time, the events that its stream
awaits and the end of that stream's last work. It takes its bytes over a bandwidth, or a given time.
No real time enters, so the same log always gives the same times.
"""

import bisect
import collections
from typing import NamedTuple

from tests.pretend_gpu.log import EVERY_STREAM, HOST


class Hardware(NamedTuple):
    """Bandwidths are bytes a second in each direction. The defaults are for H100s."""

    memory: float = 3e12
    host_memory: float = 40e9
    """This is what one rank gets of the host's."""
    bus: float = 50e9
    nvlink: float | None = 450e9
    """Without it, collectives within a node share the bus with copies."""
    node: int = 8
    """So many ranks share a machine, and its one link to the network."""
    network: float = 25e9 / 8
    launch: float = 10e-6
    """The host needs so many seconds to issue any kernel or collective."""
    latency: float = 30e-6
    """A collective holds its communicator so many seconds before its first byte moves."""


class Moment(NamedTuple):
    seconds: float = 0.0
    cause: str = "the host"
    """The name of the work that ended then."""


class Span(NamedTuple):
    """One kernel or collective, with its times."""

    entry: object
    start: float
    end: float
    idle: float
    """Its stream had nothing to do for so long before it."""
    awaited: str


class Link:
    """Carries one transfer at a time. A later one uses the gaps that earlier ones have left."""

    def __init__(self, bandwidth, least_queued=1 << 16):
        """A transfer of fewer bytes than `least_queued` slips in between another's packets."""
        self._bandwidth, self._least_queued, self._busy = bandwidth, least_queued, []

    def carry(self, start, size):
        """Returns the time at which the last byte has passed."""
        left = size / self._bandwidth
        if size < self._least_queued:
            return start + left
        at = bisect.bisect_right(self._busy, start, key=lambda interval: interval[1])
        while left > 0:
            begin, end = self._busy[at] if at < len(self._busy) else (float("inf"),) * 2
            if (used := min(begin - start, left)) > 0:
                self._busy.insert(at, (start, start + used))
                at, start, left = at + 1, start + used, left - used
            if left > 0:
                at, start = at + 1, end
        return start


def sent_bytes(name, size, members, node):
    """Returns the bytes that rank 0 sends within its node, and those that its node sends out.

    Where a group has only some of a node's ranks, the others are taken to do the same in theirs.
    """
    count, local = len(members), sum(rank < node for rank in members)
    if count == 1:
        return 0, 0
    if name in ("all_to_all", "gather", "scatter"):  # each part goes straight to its rank
        inside, outside = size * (local - 1) / count, size * local * (count - local) / count
    else:  # a ring, which crosses each link once
        share = {"all_reduce": 2, "all_gather": 1, "reduce_scatter": 1}.get(name)
        ring = size * share * (count - 1) / count if share else size
        inside, outside = ring * (local > 1), ring * (local < count)
    return inside, outside * node / local


def play(entries, hardware, members):
    """Returns a Span for each kernel and collective. `members` has each communicator's ranks."""
    clocks = _Clocks(hardware, members)
    return [span for entry in entries if (span := getattr(clocks, entry.kind)(entry))]


class _Clocks:
    def __init__(self, hardware, members):
        self._hardware, self._members = hardware, members
        self._threads, self._streams, self._communicators, self._marks = (
            collections.defaultdict(Moment) for _ in range(4)
        )
        self._last_ends = collections.defaultdict(float)
        self._up, self._down = Link(hardware.bus), Link(hardware.bus)
        self._within = [Link(hardware.nvlink)] if hardware.nvlink else [self._up, self._down]
        self._network = Link(hardware.network)

    def mark(self, entry):
        streams = self._streams if entry.stream == EVERY_STREAM else [entry.stream]
        ends = [self._streams[stream] for stream in streams if stream != HOST]
        self._marks[entry.number] = max([self._threads[entry.thread], *ends])

    def wait(self, entry):
        """A mark from before the log began counts as passed."""
        clocks, key = self._clock_of(entry)
        clocks[key] = max(clocks[key], self._marks[entry.detail])

    def kernel(self, entry):
        on_host = entry.stream == HOST
        start = self._threads[entry.thread] if on_host else self._launch(entry)
        bandwidth = self._hardware.host_memory if on_host else self._hardware.memory
        end = max(
            start.seconds + max(entry.seconds, entry.bytes / bandwidth),
            self._up.carry(start.seconds, entry.uploaded),
            self._down.carry(start.seconds, entry.downloaded),
        )
        return self._finish(entry, start, Moment(end, "the host's " * on_host + entry.name))

    def collective(self, entry):
        start = max(self._launch(entry), self._communicators[entry.detail])
        members, moving = self._members[entry.detail], start.seconds + self._hardware.latency
        inside, outside = sent_bytes(entry.name, entry.bytes, members, self._hardware.node)
        ends = [link.carry(moving, inside) for link in self._within]
        end = Moment(max(*ends, self._network.carry(moving, outside)), entry.name)
        self._communicators[entry.detail] = end
        return self._finish(entry, start, end)

    def _launch(self, entry):
        """Returns the moment at which the stream can start the work."""
        host = self._threads[entry.thread]
        host = host._replace(seconds=host.seconds + self._hardware.launch)
        self._threads[entry.thread] = host
        return max(host, self._streams[entry.stream])

    def _finish(self, entry, start, end):
        clocks, key = self._clock_of(entry)
        clocks[key], place = end, (entry.stream, key)
        idle, self._last_ends[place] = start.seconds - self._last_ends[place], end.seconds
        return Span(entry, start.seconds, end.seconds, idle, start.cause)

    def _clock_of(self, entry):
        if entry.stream == HOST:
            return self._threads, entry.thread
        return self._streams, entry.stream
