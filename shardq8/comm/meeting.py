"""Ranks meet on the host before a call that needs them all, so that a lone call cannot hang.

A meeting goes through the c10d store. It issues no collective and does not wait for the device.
"""

import collections
import json
import secrets
import time
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch.distributed as dist

from shardq8._compat import c10d_private
from shardq8._log import log
from shardq8._text import printable
from shardq8.comm import lookout, progress
from shardq8.comm.board import Board, Notice
from shardq8.errors import LoneCallError

SAY_AFTER_SECONDS = 60.0
_MOMENT_SECONDS = 0.5
_READS_PER_SECOND = 20_000  # by all waiting ranks together, which one TCPStore can serve

_venues: weakref.WeakKeyDictionary[Any, "Venue | None"] = weakref.WeakKeyDictionary()
_lookout: lookout.Lookout | None = None


def venue_of(process_group: Any) -> "Venue | None":
    """Gives None where the other ranks are not real, as under torch's fake back end."""
    global _lookout
    if process_group not in _venues:
        world = dist.group.WORLD
        assert world is not None
        store = lookout.innermost(world.get_group_store())
        if isinstance(store, dist.HashStore) or dist.get_backend(process_group) == "fake":
            _venues[process_group] = None
            return None
        if _lookout is None or not _lookout.serves(world):
            if _lookout is not None:
                _lookout.stop()
            _lookout = lookout.Lookout(world)
        if process_group is not world:
            venue_of(world)  # a rank that has gone on may be in the user's barrier there
        _venues[process_group] = Venue(process_group, store, _lookout)
    return _venues[process_group]


class Arrival(NamedTuple):
    meeting: str
    note: str
    counts: progress.Counts


class Venue:
    """Where one group meets. It keeps a fixed number of keys in the store: two, and one a rank."""

    def __init__(self, process_group: Any, store: dist.Store, watcher: lookout.Lookout) -> None:
        self.ranks = dist.get_process_group_ranks(process_group)
        self.rank, self.timeout = dist.get_rank(), c10d_private.timeout(process_group)
        self.store, self.lookout = lookout.store_for(process_group, store), watcher
        self.board = Board(self.store)
        # A store can outlive a restart. Ranks that are waiting already will open a new meeting.
        self.board.wipe()
        self.has_met = False
        """Until then, the board may still show the farewell of an earlier process group."""
        watcher.watch(process_group)

    def meet(self, call: str, note: str) -> list[str]:
        visit = _Visit(self, call, note)
        try:
            while not visit.attend():
                pass
            self.has_met = True
            usual, others = json.loads(self.store.get("notes"))
        except (dist.DistNetworkError, dist.DistStoreError) as error:
            raise visit.store_lost() from error
        return [others.get(str(rank), usual) for rank in self.ranks]


class _Visit:
    """One rank's call. It outlasts any meeting that another rank closes by leaving."""

    def __init__(self, venue: Venue, call: str, note: str) -> None:
        self._venue, self._board, self._store = venue, venue.board, venue.store
        self._call, self._note, self._rank = call, note, venue.rank
        self._counts = venue.lookout.progress.on_devices()
        self._start, self._has_said = time.monotonic(), False
        self._meeting = ""

    def attend(self) -> bool:
        """Returns True once all have arrived, or False if the meeting was closed before that."""
        self._require_store()
        notice = self._board.change(self._with_meeting)
        self._require_nobody_gone(notice)
        if notice.call != self._call:
            clash = [notice.meeting, self._call, self._rank]
            self._close(notice.meeting, clash=clash)
            raise self._lone(f"rank {notice.opener} called {notice.call} instead")
        self._meeting, count_key = notice.meeting, f"count/{notice.meeting}"
        try:
            arrival = Arrival(self._meeting, self._note, self._counts)
            self._store.set(f"rank/{self._rank}", json.dumps(arrival))
            is_last = self._store.add(count_key, 1) == len(self._venue.ranks)
            notice = self._conclude(notice) if is_last else self._wait()
        except BaseException as error:
            if self._venue.lookout.store_is_gone():
                raise
            notice = self._close(self._meeting)
            # The last rank may have arrived meanwhile, and then it counts on this one.
            if not (notice.last_met == self._meeting and isinstance(error, LoneCallError)):
                self._store.delete_key(count_key)
                raise
            is_last = False
        if is_last or notice.last_met != self._meeting:
            self._store.delete_key(count_key)
        if notice.clash and notice.clash[0] == self._meeting:
            raise self._lone(f"rank {notice.clash[2]} called {notice.clash[1]} instead")
        return notice.last_met == self._meeting

    def _with_meeting(self, notice: Notice) -> Notice:
        """Opens a meeting, unless one is open that this rank has not already gone past."""
        if passed := progress.ahead(self._counts, notice.waiting_at):
            notice = notice.passed_by(self._rank, passed).closed()
        if notice.meeting or self._who_is_ahead(notice) is not None:
            return notice
        name = secrets.token_hex(8)
        return notice._replace(
            meeting=name, call=self._call, opener=self._rank, waiting_at=self._counts
        )

    def _conclude(self, seen: Notice) -> Notice:
        ranks = self._venue.ranks
        texts = self._store.multi_get([f"rank/{rank}" for rank in ranks])
        arrivals = {r: Arrival(*json.loads(text)) for r, text in zip(ranks, texts, strict=True)}
        least: dict[str, int] = {}
        for arrival in arrivals.values():
            least |= {key: min(n, least.get(key, n)) for key, n in arrival.counts.items()}
        for rank, arrival in arrivals.items():
            if passed := progress.ahead(arrival.counts, least):
                return self._close(self._meeting, reached=seen.passed_by(rank, passed).reached)
        ((usual, _),) = collections.Counter(a.note for a in arrivals.values()).most_common(1)
        others = {rank: each.note for rank, each in arrivals.items() if each.note != usual}
        self._store.set("notes", json.dumps([usual, others]))
        return self._close(self._meeting, seen, last_met=self._meeting, reached={})

    def _close(self, meeting: str, seen: Notice | None = None, **outcome: Any) -> Notice:
        return self._board.change(
            lambda n: n.closed(**outcome) if n.meeting == meeting else n, seen
        )

    def _wait(self) -> Notice:
        """Polls, since a store's own wait blocks its connection and logs when it times out."""
        least_pause = len(self._venue.ranks) / _READS_PER_SECOND
        while True:
            waited = time.monotonic() - self._start
            time.sleep(max(min(waited / 8, 0.05), least_pause))
            self._require_store()
            if (notice := self._board.read()).meeting != self._meeting:
                return notice
            if waited > _MOMENT_SECONDS:
                self._counts = self._venue.lookout.progress.everywhere()
                self._board.change(self._with_own_counts, notice)
            self._require_nobody_gone(notice)
            if waited > self._venue.timeout.total_seconds():
                limit = f"the process group's time-out of {self._venue.timeout}"
                raise self._lone(f"{self._absent()} did not call it within {limit}")
            if waited > SAY_AFTER_SECONDS and notice.opener == self._rank and not self._has_said:
                self._has_said = True
                log.warning(
                    f"shardq8: rank {self._rank} has waited {waited:.0f} s in "
                    f"{printable(self._call)} for {self._absent()}, and goes on waiting. "
                    "It must be called on every rank."
                )

    def _with_own_counts(self, notice: Notice) -> Notice:
        if notice.meeting != self._meeting:
            return notice
        return notice._replace(waiting_at={**self._counts, **notice.waiting_at})

    def _who_is_ahead(self, notice: Notice) -> int | None:
        reached = {key: count for key, (count, _) in notice.reached.items()}
        for key in progress.ahead(reached, self._counts):
            return notice.reached[key][1]
        return notice.opener if progress.ahead(notice.waiting_at, self._counts) else None

    def _require_nobody_gone(self, notice: Notice) -> None:
        if (rank := self._who_is_ahead(notice)) is not None:
            raise self._lone(f"rank {rank} has gone on to another collective")
        if self._venue.has_met and notice.exited not in (None, self._rank):
            raise self._lone(f"rank {notice.exited} has exited")

    def _require_store(self) -> None:
        if self._venue.lookout.store_is_gone():
            raise self.store_lost()

    def store_lost(self) -> LoneCallError:
        return self._lone("the process that served the job's store has exited")

    def _absent(self) -> str:
        # Unlike `get`, this does not wait for a key that is missing.
        texts = {r: self._store.compare_set(f"rank/{r}", "?", "?") for r in self._venue.ranks}
        return _listed([r for r, text in texts.items() if self._meeting.encode() not in text])

    def _lone(self, others: str) -> LoneCallError:
        return LoneCallError(printable(self._call), self._rank, printable(others))


def _listed(ranks: Sequence[int], most: int = 16) -> str:
    if len(ranks) == 1:
        return f"rank {ranks[0]}"
    more = f" and {len(ranks) - most} more" if len(ranks) > most else ""
    return f"ranks {', '.join(map(str, ranks[:most]))}{more}"
