"""The one thread that finishes background saves, in order."""

import os
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from shardq8._log import log
from shardq8.checkpoint.failures import dropping_locals

# Two, so that saving a checkpoint and then `last.ckpt` does not stall training.
_MOST_SNAPSHOTS = 2


class _Outcome(Future[None]):
    """A Future that notes whether its result was asked for, so a failure is raised only once."""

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
    """Returns the Future of a background save that had to be written at once."""
    done: Future[None] = Future()
    done.set_result(None)
    return done


class _Queued(NamedTuple):
    path: str | None
    done: _Outcome


class Background:
    def __init__(self) -> None:
        self.start_afresh()

    def start_afresh(self) -> None:
        self._thread = ThreadPoolExecutor(1, "shardq8-checkpoint")  # Python joins it at exit
        self._queue: deque[_Queued] = deque()

    @property
    def paths(self) -> list[str]:
        """The paths whose saves are not yet known to have ended."""
        return [each.path for each in self._queue if each.path]

    def make_room(self) -> None:
        while len(self.paths) >= _MOST_SNAPSHOTS:
            self._finish_oldest()

    def after_saves(self, action: Callable[[], None]) -> None:
        """Runs `action` once every save so far has succeeded, and never if one fails."""
        earlier = [each.done for each in self._queue]

        def if_all_succeeded() -> None:
            if not any(done.peek() for done in earlier):
                action()

        if earlier:
            self.submit(None, if_all_succeeded)
        else:
            action()

    def wait(self) -> None:
        """Waits for all saves. It raises the error of a failed one, unless its Future has."""
        while self._queue:
            self._finish_oldest()

    def poll(self) -> None:
        while self._queue and self._queue[0].done.done():
            self._finish_oldest()

    def submit(self, path: str | None, action: Callable[[], None]) -> Future[None]:
        done = _Outcome()
        done.set_running_or_notify_cancel()  # the other ranks need it, so it has no cancel

        actions = [action]  # which `run` empties, since its frame stays in an error's traceback

        def run() -> None:
            try:
                with dropping_locals():
                    actions.pop()()
            except BaseException as error:
                log.error("A background checkpoint failed: %r", error)  # nobody may ever ask
                done.set_exception(error)
            else:
                done.set_result(None)

        self._thread.submit(run)
        self._queue.append(_Queued(path, done))
        return done

    def _finish_oldest(self) -> None:
        error = self._queue[0].done.peek()
        if not self._queue.popleft().done.seen and error:
            raise error


BACKGROUND = Background()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=BACKGROUND.start_afresh)
