"""Keeps the log of what a process asks of its device, which timeline.py turns into times."""

import contextlib
from concurrent import futures
from typing import NamedTuple
from unittest import mock

import torch

HOST, EVERY_STREAM = -1, -2
"""These stand in an entry's place of a stream. A device's default stream has its index."""
_SUBMIT = futures.ThreadPoolExecutor.submit
_RESULT, _EXCEPTION = futures.Future.result, futures.Future.exception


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
        self._module, self._threads = module, {}
        self._ends, self._last_end = {}, 0
        """Each future's end is a mark in the log."""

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

    @contextlib.contextmanager
    def following_workers(self):
        def submit(executor, function, *arguments):
            return self._submit(executor, function, arguments)

        def result(future, timeout=None):
            return self._wait(_RESULT, future, timeout)

        def exception(future, timeout=None):
            return self._wait(_EXCEPTION, future, timeout)

        with (
            mock.patch.object(futures.ThreadPoolExecutor, "submit", submit),
            mock.patch.multiple(futures.Future, result=result, exception=exception),
        ):
            yield

    def _submit(self, executor, function, arguments):
        thread = self._threads.setdefault(executor, len(self._threads) + 1)
        submitted = self.enter(Entry("mark", stream=HOST))
        future = _SUBMIT(executor, self._run, thread, submitted, function, arguments)
        _EXCEPTION(future)  # it really ends now, so that the log's order is always the same
        self._ends[future] = self._last_end
        return future

    def _run(self, thread, submitted, function, arguments):
        self._module.set_thread(thread)
        self.enter(Entry("wait", stream=HOST, detail=submitted))
        try:
            return function(*arguments)
        finally:
            self._last_end = self.enter(Entry("mark", stream=HOST))

    def _wait(self, method, future, timeout):
        self.enter(Entry("wait", "a worker", HOST, self._ends.get(future, 0)))
        return method(future, timeout)
