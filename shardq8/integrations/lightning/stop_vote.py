"""How the ranks agree on a step boundary to stop at, with no collective and no wait for a device.

Training only counts the boundaries that it passes. A thread on each rank watches the c10d store.
Once any rank calls a vote there, each thread names its rank's next boundary, and holds the rank at
it until all have spoken. The latest boundary wins, so a host that ran ahead never has to go back.
It takes a thread, since a rank may be inside a collective that waits for one that is being held.
"""

import threading
import time
from collections.abc import Callable

import torch.distributed as dist

from shardq8._log import log

POLL_SECONDS = 0.1
_MOST_POLLS_PER_SECOND = 2000  # of all ranks together


class StopVote:
    """One vote. Every rank must pass the same boundaries while it lives."""

    def __init__(self, store: dist.Store, size: int, wants_to_stop: Callable[[], bool]) -> None:
        """`store` must be this vote's own connection and prefix: a busy one would block it."""
        self._store, self._size, self._wants_to_stop = store, size, wants_to_stop
        self._pause = max(POLL_SECONDS, size / _MOST_POLLS_PER_SECOND)
        self._may_pass = threading.Lock()
        self._closed = threading.Event()
        self._next = 0
        self._agreed: int | None = None
        self._error: Exception | None = None
        self._thread = threading.Thread(target=self._watch, name="shardq8-stop-vote", daemon=True)
        self._thread.start()

    def stops_here(self) -> bool:
        """Call it at each boundary. It is true at the same one on every rank."""
        with self._may_pass:
            if self._error:
                raise RuntimeError(
                    "The ranks could not agree on a step to stop at."
                ) from self._error
            self._next += 1
            return self._next - 1 == self._agreed

    def close(self) -> None:
        self._closed.set()
        self._thread.join()

    def _watch(self) -> None:
        try:
            while not (self._wants_to_stop() or self._store.check(["called"])):
                if self._closed.wait(self._pause):
                    return
        except RuntimeError as error:  # training itself may not need the store
            log.warning("shardq8 lost the store, and cannot stop on a signal any more: %s", error)
            return
        with self._may_pass:
            try:
                self._agreed = self._vote(self._next)
            except (RuntimeError, TimeoutError) as error:
                self._error = error

    def _vote(self, own: int) -> int | None:
        store, seen = self._store, ""
        store.set("called", "1")
        while not seen or int(seen) < own:  # an atomic maximum
            seen = store.compare_set("latest", seen, str(own)).decode()
        if store.add("voters", 1) == self._size:
            store.set("complete", "1")
        deadline = time.monotonic() + store.timeout.total_seconds()  # type: ignore[attr-defined]
        while not store.check(["complete"]):
            if self._closed.wait(self._pause):
                return None
            if time.monotonic() > deadline:
                raise TimeoutError(f"Only {store.add('voters', 0)} of {self._size} ranks answered.")
        return int(store.get("latest"))
