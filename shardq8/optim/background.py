"""Runs the host's step on a worker thread, and makes whatever needs its memory wait for it.

Each update names the tensors that it reads or writes, and is found again by their addresses. The
worker takes the updates in the order given. Python lets it finish before the process exits, and
Ctrl-C interrupts only a wait, so a step that has begun always ends.
"""

import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor

from shardq8._log import log

FAILED = (
    "The last optimizer step failed half way, so some weights are stepped and others are not. "
    "They can be neither saved nor stepped again. Resume from the last checkpoint."
)


class _Update:
    def __init__(self, function: Callable[[], object], tensors: Sequence[Tensor]) -> None:
        self._function, self._tensors = function, tensors
        self._threads = torch.get_num_threads()

    def run(self) -> None:
        try:
            if torch.get_num_threads() != self._threads:  # each thread has a setting of its own
                torch.set_num_threads(self._threads)
            self._function()
        except Exception as error:
            log.error("shardq8: the step failed on the host: %r", error)  # in case none waits
            raise
        finally:
            # Before anyone wakes up, since backward reuses only gradients that nothing holds.
            del self._function, self._tensors


class _Worker:
    """Only the threads that submit and wait change its records. They keep no tensor alive."""

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(1, "shardq8-step")
        self.unawaited: dict[Future[None], None] = {}
        self.by_address: dict[int, Future[None]] = {}

    def submit(self, function: Callable[[], object], tensors: Sequence[Tensor]) -> Future[None]:
        future = self._executor.submit(_Update(function, tensors).run)
        self.unawaited[future] = None
        self.by_address.update((each.data_ptr(), future) for each in tensors if each.numel())
        return future

    def wait(self, future: Future[None]) -> None:
        if future not in self.unawaited:
            return
        error = future.exception()
        for ended in [future] if error is None else list(self.unawaited):
            ended.exception()
            self.unawaited.pop(ended, None)
        if not self.unawaited:
            self.by_address.clear()
        if error is not None:
            raise RuntimeError(FAILED) from error

    def finish(self) -> None:
        """Waits for every update, and leaves any error to the next `wait`."""
        for future in list(self.unawaited):
            future.exception()


_worker = _Worker()
# A forked process, such as a data loader's, has no worker thread, and must get finished weights.
os.register_at_fork(before=_worker.finish, after_in_child=_worker.__init__)  # type: ignore[misc]


def submit(function: Callable[[], object], tensors: Sequence[Tensor]) -> Future[None]:
    """Runs the function after all earlier ones. It may use no memory but that of `tensors`."""
    return _worker.submit(function, tensors)


def is_in_use(tensor: Tensor) -> bool:
    """Whether an update that has not ended reads or writes this plain tensor."""
    future = _worker.by_address.get(tensor.data_ptr())
    return future is not None and not future.done()


def wait_for(tensors: Iterable[Tensor]) -> None:
    """Waits for the updates that read or write these plain tensors."""
    for tensor in tensors if _worker.unawaited else ():
        is_plain = type(tensor) is Tensor and tensor.is_cpu
        if is_plain and (future := _worker.by_address.get(tensor.data_ptr())):
            _worker.wait(future)


def wait(updates: Iterable[Future[None]] | None = None) -> None:
    """Waits for these updates, or for all. The first wait to meet a failed one raises its error."""
    for future in list(_worker.unawaited if updates is None else updates):
        _worker.wait(future)
