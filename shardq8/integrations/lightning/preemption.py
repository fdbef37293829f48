"""Moves Lightning's answers to SIGTERM and to SLURM's requeue signal to a step boundary.

Lightning acts inside the signal handler, wherever each rank happens to be. Saving sharded state
takes collectives, so here the handlers only take note, and the ranks act together later.
"""

import secrets
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch.distributed as dist

from shardq8._compat import torch_private
from shardq8.comm.group import Group
from shardq8.integrations.lightning import private_signals
from shardq8.integrations.lightning.private_loops import FitLoops
from shardq8.integrations.lightning.stop_vote import StopVote


class Preemption:
    """It lasts for one call of `fit`, `validate`, `test` or `predict`."""

    def __init__(self, trainer: Any, group: Group) -> None:
        self._trainer, self._group = trainer, group
        self._loops, self._signals = FitLoops(trainer), private_signals.Signals(trainer)
        self._got_requeue = self._got_sigterm = False
        self._vote: StopVote | None = None
        self._last_step = 0
        self.is_answering = False
        """Whether all ranks stand at a boundary, to answer a signal."""
        self._installed = ExitStack()
        self._installed.enter_context(self._signals.handled_by(self._on_requeue, self._on_sigterm))
        self._installed.enter_context(self._loops.around(stage=self._run))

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
        """A vote may still be open, and there is no later boundary."""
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
        requeue, sigterm = zip(
            *self._group.everyones((self._got_requeue, self._got_sigterm)), strict=True
        )
        return any(requeue), any(sigterm)
