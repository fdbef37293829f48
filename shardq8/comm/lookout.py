"""The thread that speaks for this rank while others wait in a meeting that it has not come to."""

import contextlib
import select
import socket
import sys
import threading
import traceback
import weakref
from multiprocessing import util
from typing import Any

import torch.distributed as dist

from shardq8._compat import c10d_private
from shardq8.comm import progress
from shardq8.comm.board import Board, Notice

_LEAST_PAUSE_SECONDS = 0.25
_READS_PER_SECOND = 512  # of each board, by all ranks together


def innermost(store: dist.Store) -> dist.Store:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store


def store_for(process_group: Any, jobs_store: dist.Store) -> dist.Store:
    return dist.PrefixStore(f"shardq8/meetings/{process_group.group_name}", jobs_store)


class Lookout:
    """Lasts as long as the default process group, and then tells the others that it has ended."""

    def __init__(self, world: Any) -> None:
        self.progress = progress.Progress()
        self._world, self._rank = weakref.ref(world), dist.get_rank()
        self._pause = max(_LEAST_PAUSE_SECONDS, dist.get_world_size() / _READS_PER_SECOND)
        self._store: Any = innermost(world.get_group_store())
        self._server = None
        if isinstance(self._store, dist.TCPStore):
            # torch logs a stack trace if we ask a server that has closed. This shows it quietly.
            self._server = socket.create_connection((self._store.host, self._store.port))
            # The main thread's connection blocks while it waits, and keeps rank 0's server alive.
            self._store = self._store.clone()  # type: ignore[attr-defined]
        self._boards: list[Board] = []
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="shardq8-lookout", daemon=True)
        self._thread.start()
        # Unlike atexit, this also runs in a rank that was forked, and not in a loader's workers.
        self.stop = util.Finalize(None, self._stop, exitpriority=0)

    def serves(self, world: Any) -> bool:
        return self._world() is world

    def watch(self, process_group: Any) -> None:
        self.progress.follow(process_group)
        if (store := self._store) is not None:
            self._boards.append(Board(store_for(process_group, store)))

    def store_is_gone(self) -> bool:
        with contextlib.suppress(OSError):
            poller = select.poll()
            if self._server is not None:
                poller.register(self._server, select.POLLIN)
            return bool(poller.poll(0))
        return True

    def _stop(self) -> None:
        self._stopping.set()
        self._thread.join(5)

    def _run(self) -> None:
        with contextlib.suppress(RuntimeError):  # the store went down with its rank
            while not (self._stopping.wait(self._pause) or self._is_leaving()):
                self._on_each_board(self._with_progress)
            self._on_each_board(self._with_farewell)
        self._store, self._boards = None, []  # a FileStore removes its file once it is let go of

    def _on_each_board(self, changed: Any) -> None:
        for board in self._boards:
            if not self.store_is_gone():
                board.change(changed)

    def _is_leaving(self) -> bool:
        return (
            (world := self._world()) is None or c10d_private.is_destroyed(world) or _is_destroying()
        )

    def _with_progress(self, notice: Notice) -> Notice:
        if not notice.waiting_at:
            return notice
        over_gloo = any(key.endswith("/gloo") for key in notice.waiting_at)
        own = self.progress.everywhere() if over_gloo else self.progress.on_devices()
        return notice.passed_by(self._rank, progress.ahead(own, notice.waiting_at))

    def _with_farewell(self, notice: Notice) -> Notice:
        return notice._replace(exited=self._rank) if notice.exited is None else notice


def _is_destroying() -> bool:
    """NCCL's `destroy_process_group` waits for the other ranks, and only the stack shows it."""
    frame = sys._current_frames().get(threading.main_thread().ident or 0)  # noqa: SLF001
    return frame is not None and any(
        each.f_code is dist.destroy_process_group.__code__
        and each.f_locals.get("group") in (None, dist.group.WORLD)
        for each, _ in traceback.walk_stack(frame)
    )
