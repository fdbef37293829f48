"""The one thread that finishes background saves, in order."""

import logging
import os
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

_log = logging.getLogger("shardq8")

# Two, so that saving a checkpoint and then `last.ckpt` does not stall training.
_MOST_SNAPSHOTS = 2


class _Outcome(Future[None]):
    """Notes whether the caller has asked for it, so that a failure is raised only once."""

    seen = False

    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self.seen = True
        return error

    def peek(self) -> BaseException | None:
        return super().exception()


def finished() -> Future[None]:
    """Stands for a background save that had to be written at once."""
    done: Future[None] = Future()
    done.set_result(None)
    return done


class _Task(NamedTuple):
    path: str | None
    done: _Outcome


class Background:
    def __init__(self) -> None:
        self.start_afresh()

    def start_afresh(self) -> None:
        self._thread = ThreadPoolExecutor(1, "shardq8-checkpoint")  # Python joins it at exit
        self._tasks: deque[_Task] = deque()

    @property
    def paths(self) -> list[str]:
        """Those whose save is not yet known to have ended."""
        return [task.path for task in self._tasks if task.path]

    def make_room(self) -> None:
        while len(self.paths) >= _MOST_SNAPSHOTS:
            self._finish_oldest()

    def save(self, path: str, work: Callable[[], None]) -> Future[None]:
        return self._submit(path, work)

    def after_saves(self, work: Callable[[], None]) -> None:
        """Runs `work` once every save so far has succeeded, and never if one fails."""
        earlier = [task.done for task in self._tasks]

        def if_all_succeeded() -> None:
            if not any(done.peek() for done in earlier):
                work()

        if earlier:
            self._submit(None, if_all_succeeded)
        else:
            work()

    def wait(self) -> None:
        """Raises the error of a failed save, unless its Future has done so."""
        while self._tasks:
            self._finish_oldest()

    def poll(self) -> None:
        while self._tasks and self._tasks[0].done.done():
            self._finish_oldest()

    def _submit(self, path: str | None, work: Callable[[], None]) -> Future[None]:
        done = _Outcome()
        done.set_running_or_notify_cancel()  # the other ranks need it, so it has no cancel

        def run() -> None:
            try:
                work()
            except BaseException as error:
                _log.error("A background checkpoint failed: %r", error)  # nobody may ever ask
                done.set_exception(error)
            else:
                done.set_result(None)

        self._thread.submit(run)
        self._tasks.append(_Task(path, done))
        return done

    def _finish_oldest(self) -> None:
        error = self._tasks[0].done.peek()
        if not self._tasks.popleft().done.seen and error:
            raise error


BACKGROUND = Background()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=BACKGROUND.start_afresh)
