"""The one key in the c10d store that says how a group's meeting stands."""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

import torch.distributed as dist

from shardq8.comm.progress import Counts

_KEY = "board"


class Notice(NamedTuple):
    meeting: str = ""
    """A random name for the meeting that is open, if one is."""
    call: str = ""
    opener: int = 0
    waiting_at: Counts = {}  # noqa: RUF012
    """How far the ranks in the open meeting have come."""
    reached: dict[str, list[int]] = {}  # noqa: RUF012
    """Where a rank has issued more collectives than one that waits: how many, and which rank."""
    last_met: str = ""
    """The last meeting at which all arrived. None can follow it until all have read this."""
    clash: list[Any] | None = None
    """The last meeting at which a rank arrived with another call, that call, and the rank."""
    exited: int | None = None

    def closed(self, **changes: Any) -> "Notice":
        return self._replace(meeting="", call="", waiting_at={}, **changes)

    def passed_by(self, rank: int, counts: Counts) -> "Notice":
        news = {k: [n, rank] for k, n in counts.items() if n > self.reached.get(k, [-1])[0]}
        return self._replace(reached=self.reached | news)


class Board:
    """Every change is a compare-and-set, so all ranks agree on how each meeting ended."""

    def __init__(self, store: dist.Store) -> None:
        self._store = store

    def wipe(self) -> None:
        self._store.set(_KEY, json.dumps(Notice()))

    def read(self) -> Notice:
        return Notice(*json.loads(self._store.get(_KEY)))

    def change(self, changed: Callable[[Notice], Notice], seen: Notice | None = None) -> Notice:
        """Applies `changed` to the notice that is up, and returns the result."""
        seen = seen or self.read()
        while (wanted := changed(seen)) != seen:
            now = self._store.compare_set(_KEY, json.dumps(seen), json.dumps(wanted))
            if (seen := Notice(*json.loads(now))) == wanted:
                break
        return seen
