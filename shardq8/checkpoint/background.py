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


class _Task(NamedTuple):
    path: str | None
    done: Future[None]


class Background:
    def __init__(self) -> None:
        self._reset()

    def _reset(self) -> None:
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
            if not any(done.exception() for done in earlier):
                work()

        if earlier:
            self._submit(None, if_all_succeeded)
        else:
            work()

    def wait(self) -> None:
        """Raises the error of a save that failed."""
        while self._tasks:
            self._finish_oldest()

    def poll(self) -> None:
        while self._tasks and self._tasks[0].done.done():
            self._finish_oldest()

    def _submit(self, path: str | None, work: Callable[[], None]) -> Future[None]:
        def logged() -> None:
            try:
                work()
            except Exception as error:  # nobody may ever ask for the result
                _log.error("A background checkpoint failed: %r", error)
                raise

        self._tasks.append(_Task(path, self._thread.submit(logged)))
        return self._tasks[-1].done

    def _finish_oldest(self) -> None:
        error = self._tasks[0].done.exception()
        self._tasks.popleft()
        if error:
            raise error


BACKGROUND = Background()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=BACKGROUND._reset)
