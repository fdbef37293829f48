"""Moves Lightning's answers to SIGTERM and to SLURM's requeue signal to a step boundary.

Lightning acts inside the signal handler, wherever each rank happens to be. Saving sharded state
takes collectives, so here the handlers only take note, and the ranks act together later.
"""

import secrets
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch.distributed as dist

from shardq8 import _torch_private
from shardq8.comm.group import Group
from shardq8.integrations.lightning import bookmark, private
from shardq8.integrations.lightning.stop_vote import StopVote


class Preemption:
    """It lasts for one call of `fit`, `validate`, `test` or `predict`."""

    def __init__(self, trainer: Any, group: Group) -> None:
        self._trainer, self._group = trainer, group
        self._loops, self._signals = private.FitLoops(trainer), private.Signals(trainer)
        self._got_requeue = self._got_sigterm = False
        self._vote: StopVote | None = None
        self._last_step = 0
        self.stopped_at: bookmark.Bookmark | None = None
        """While the ranks stand at a boundary. Rank 0 has the one to save."""
        self.resume_from: bookmark.Bookmark | None = None
        self._installed = ExitStack()
        self._installed.enter_context(self._signals.handled_by(self._on_requeue, self._on_sigterm))
        self._installed.enter_context(private.around_the_loop(trainer, self._run))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a data loader's worker may be sent a copy of the Trainer

    def close(self) -> None:
        self._installed.close()
        if self._got_sigterm:
            self._signals.mark_sigterm()

    def _on_requeue(self) -> None:
        self._got_requeue = True

    def _on_sigterm(self) -> None:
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
        with ExitStack() as stack:
            stack.enter_context(
                self._loops.calling(self._after_batch, self._boundary, self._at_end)
            )
            if self.resume_from is not None:
                stack.enter_context(bookmark.resuming(self.resume_from, self._trainer, self._group))
            stack.callback(self._close_vote)
            self._open_vote()
            return loop()

    def _open_vote(self) -> None:
        if self._group.size > 1:
            prefix = f"shardq8/stop/{self._group.rank_zeros(secrets.token_hex(8))}"
            connection = _torch_private.default_store().clone()  # type: ignore[attr-defined]
            store = dist.PrefixStore(prefix, connection)
            self._vote = StopVote(store, self._group.size, self._got_a_signal)

    def _close_vote(self) -> None:
        if self._vote:
            self._vote.close()

    def _got_a_signal(self) -> bool:
        return self._got_requeue or self._got_sigterm

    def _after_batch(self) -> None:
        """No checkpoint holds gradients, so only a batch that stepped ends at a boundary."""
        stepped = self._trainer.global_step != self._last_step
        self._last_step = self._trainer.global_step
        if stepped and not self._loops.epoch_is_over:
            self._boundary(mid_epoch=True)

    def _boundary(self, mid_epoch: bool = False) -> None:
        if self._vote.stops_here() if self._vote else self._got_a_signal():
            self._answer_signals(mid_epoch)
            self._open_vote()

    def _at_end(self) -> None:
        """A vote may still be open, and there is no later boundary."""
        self._answer_signals(mid_epoch=False)

    def _answer_signals(self, mid_epoch: bool) -> None:
        requeue, sigterm = self._anyones_signals()
        self._close_vote()
        if requeue or sigterm:
            self.stopped_at = bookmark.make(self._trainer, self._group, mid_epoch)
        if requeue:
            self._signals.save_and_requeue()
            self._got_requeue = False  # a repeat during the save has been answered too
            _, sigterm = self._anyones_signals()
        if sigterm:
            self._signals.leave_on_sigterm()
        self.stopped_at = None

    def _anyones_signals(self) -> tuple[bool, bool]:
        requeue, sigterm = zip(
            *self._group.everyones((self._got_requeue, self._got_sigterm)), strict=True
        )
        return any(requeue), any(sigterm)
