"""Moves Lightning's answers to SIGTERM and to SLURM's requeue signal to a step boundary.

Lightning acts inside the signal handler, wherever each rank happens to be. Saving sharded state
takes collectives, so here the handlers only take note, and the ranks act together later.
"""

import secrets
import threading
import time
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from shardq8._compat import torch_private
from shardq8._compat.lightning import signals
from shardq8._compat.lightning.loops import FitLoops
from shardq8._compat.lightning.overrides import LeftOutOfCopies
from shardq8._log import log
from shardq8.comm.group import Group

POLL_SECONDS = 0.1
_MOST_POLLS_PER_SECOND = 2000  # of all ranks together


class Preemption(LeftOutOfCopies):
    """Answers the signals during one call of `fit`, `validate`, `test` or `predict`."""

    def __init__(self, trainer: Any, group: Group) -> None:
        self._trainer, self._group = trainer, group
        self._loops, self._signals = FitLoops(trainer), signals.Signals(trainer)
        self._got_requeue = self._got_sigterm = False
        self._vote: StopVote | None = None
        self._last_step = 0
        self.is_answering = False
        """Whether all ranks stand at a boundary, to answer a signal."""
        self._installed = self._signals.handled_by(self._on_requeue, self._on_sigterm)
        self._installed.enter_context(self._loops.around(loop=self._run))

    def close(self) -> None:
        self._installed.close()
        if self._got_sigterm:
            self._signals.mark_sigterm()

    def _on_requeue(self, *_: object) -> None:
        self._got_requeue = True

    def _on_sigterm(self, *_: object) -> None:
        self._got_sigterm = True
        if self._trainer.state.fn != "fit":  # with nothing to save, each rank may leave alone
            self._signals.mark_sigterm()
            self._signals.pass_sigterm_to_children()

    def _run(self, loop: Callable[[], Any]) -> Any:
        if self._trainer.state.fn != "fit":
            results = loop()
            if any(self._group.everyones(self._got_requeue)):
                self._signals.save_and_requeue()
            return results
        self._last_step = self._trainer.global_step
        with self._loops.around(
            batch_end=self._end_batch,
            epoch_end=self._end_epoch,
            train_end=self._end_training,
            sigterm_check=lambda _: None,  # Lightning's own waits for the device at every batch
        ):
            self._open_vote()
            try:
                return loop()
            finally:
                self._close_vote()

    def _open_vote(self) -> None:
        if self._group.size > 1:
            prefix = f"shardq8/stop/{self._group.rank_zeros(secrets.token_hex(8))}"
            connection = torch_private.default_store().clone()  # type: ignore[attr-defined]
            store = dist.PrefixStore(prefix, connection)
            self._vote = StopVote(store, self._group.size, self._got_a_signal)

    def _close_vote(self) -> None:
        if self._vote:
            self._vote.close()
            self._vote = None  # which closes its connection

    def _got_a_signal(self) -> bool:
        return self._got_requeue or self._got_sigterm

    def _end_batch(self, end: Callable[..., None], *args: Any) -> None:
        """No checkpoint holds gradients, so only a batch that stepped ends at a boundary."""
        end(*args)
        stepped = self._trainer.global_step != self._last_step
        self._last_step = self._trainer.global_step
        if stepped and not self._loops.epoch_is_over:
            self._boundary()

    def _end_epoch(self, end: Callable[[], None]) -> None:
        end()
        self._boundary()

    def _boundary(self) -> None:
        if self._vote.stops_here() if self._vote else self._got_a_signal():
            self._answer_signals()
            self._open_vote()

    def _end_training(self, end: Callable[[], None]) -> None:
        """Answers now any signal that is still being voted on, since no boundary follows."""
        self._answer_signals()  # before `on_train_end` replaces the weights with averaged ones
        end()

    def _answer_signals(self) -> None:
        requeue, sigterm = self._anyones_signals()
        self._close_vote()
        self.is_answering = requeue or sigterm
        if requeue:
            self._signals.save_and_requeue()
            self._got_requeue = False  # a repeat during the save has been answered too
            _, sigterm = self._anyones_signals()
        if sigterm:
            self._signals.leave_on_sigterm()
        self.is_answering = False

    def _anyones_signals(self) -> tuple[bool, bool]:
        got = self._group.everyones((self._got_requeue, self._got_sigterm))
        return any(requeue for requeue, _ in got), any(sigterm for _, sigterm in got)


class StopVote:
    """Agrees on one step boundary to stop at, with no collective and no wait for a device.

    Training only counts the boundaries, which must be the same on every rank. A thread watches the
    c10d store. Once any rank calls a vote there, each thread names its rank's next boundary, and
    holds the rank at it until all have spoken. The latest wins, so no host has to go back. It takes
    a thread, since a rank may be inside a collective that waits for one that is being held.
    """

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
        """Counts a boundary, and returns True at the one that the ranks have agreed on."""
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
