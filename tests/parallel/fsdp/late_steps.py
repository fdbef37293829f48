"""The slowest possible worker thread, on which a missing wait always shows, and with no timing."""

import collections
import contextlib
from concurrent.futures import Future, ThreadPoolExecutor
from unittest import mock

from shardq8.optim import background


class LateWorker:
    """Runs each update, on a thread, only once someone waits for it or for a later one."""

    def __init__(self, thread):
        self._thread, self.queue = thread, collections.deque()
        self.submitted, self.next_wait_raises = 0, None

    def submit(self, function):
        self.submitted += 1
        self.queue.append((future := _LateFuture(self), function))
        return future

    def run_up_to(self, awaited):
        if error := self.next_wait_raises:
            self.next_wait_raises = None
            raise error
        while not awaited.done():
            future, function = self.queue.popleft()
            error = self._thread.submit(function).exception()
            future.set_exception(error) if error else future.set_result(None)


class _LateFuture(Future):
    def __init__(self, worker):
        super().__init__()
        self._worker = worker

    def exception(self, timeout=None):
        self._worker.run_up_to(self)
        return super().exception(timeout)


@contextlib.contextmanager
def steps_only_when_awaited():
    with (
        ThreadPoolExecutor(1) as thread,
        mock.patch.object(background._worker, "_executor", worker := LateWorker(thread)),
    ):
        try:
            yield worker
        finally:
            background.wait()
