"""Keeps the log of what a process asks of its device, which timeline.py turns into times."""

from typing import NamedTuple

import torch

HOST, EVERY_STREAM = -1, -2
"""These stand in an entry's place of a stream. A device's default stream has its index."""


class Entry(NamedTuple):
    kind: str
    """It is "kernel", "collective", "mark" for the recording of an event, or "wait" for one."""
    name: str = ""
    stream: int = 0
    detail: int = 0
    """A collective has its communicator's number here, and a wait has that of its mark."""
    bytes: int = 0
    """A kernel moves these in its own side's memory. A collective has its larger buffer's size."""
    uploaded: int = 0
    downloaded: int = 0
    seconds: float = 0.0
    """A kernel that stands for arithmetic is given its time."""
    thread: int = 0
    """The main thread and autograd's are 0, since they take turns."""
    number: int = 0


class Log:
    def __init__(self, module):
        self._module = module

    def take(self):
        return list(map(Entry._make, self._module.take_log()))

    def enter(self, entry):
        """Returns the number that the entry gets."""
        return self._module.enter(*entry[:-2])

    def enter_kernel(self, name, spans, stream):
        """Each span is an address, a length, whether it is read and whether it is written."""
        own = uploaded = downloaded = 0
        for address, length, reads, writes in spans:
            if stream != HOST and self._module.is_pinned(address):
                uploaded, downloaded = uploaded + length * reads, downloaded + length * writes
            else:
                own += length * (reads + writes)
        self.enter(Entry("kernel", name, stream, 0, own, uploaded, downloaded))

    def compute(self, name, seconds, reads, writes):
        stream = torch.cuda.current_stream()
        uses = [*((each, False) for each in reads), *((each, True) for each in writes)]
        spans = [(*self._module.extent(tensor), is_written) for tensor, is_written in uses]
        self._module.touch(spans, name, stream.device_index, stream.stream_id)
        self.enter(Entry("kernel", name, stream.stream_id or stream.device_index, seconds=seconds))
