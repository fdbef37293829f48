"""Lightning's handling of SIGTERM and of SLURM's requeue signal."""

import contextlib
import signal
import sys
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from shardq8.integrations.lightning import private_checkpoints
from shardq8.integrations.lightning.overrides import overridden
from shardq8.integrations.lightning.private_names import LIGHTNING


class Signals:
    """Lightning's signal connector, with noticing a signal and answering it taken apart."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._connector = trainer, trainer._signal_connector

    @contextlib.contextmanager
    def handled_by(
        self, requeue: Callable[[], None], sigterm: Callable[[], None]
    ) -> Iterator[None]:
        """Lightning still decides which signals to catch, and calls the user's own handlers."""
        with (
            overridden(self._connector, "_slurm_sigusr_handler_fn", lambda *_: requeue()),
            overridden(self._connector, "_sigterm_notifier_fn", lambda *_: sigterm()),
        ):
            yield

    def save_and_requeue(self) -> None:
        signum = self._trainer.strategy.cluster_environment.requeue_signal
        type(self._connector)._slurm_sigusr_handler_fn(self._connector, signum, None)

    def mark_sigterm(self) -> None:
        self._connector.received_sigterm = True

    def pass_sigterm_to_children(self) -> None:
        if launcher := self._trainer.strategy.launcher:
            launcher.kill(signal.SIGTERM)

    @LIGHTNING.needed_for("stopping on SIGTERM")
    def leave_on_sigterm(self) -> NoReturn:
        trainer = self._trainer
        self.mark_sigterm()
        private_checkpoints.save_before_leaving(trainer)
        loops = sys.modules[type(trainer.fit_loop).__module__]  # under either of Lightning's names
        error = loops.SIGTERMException()
        if trainer.strategy.launcher and trainer.strategy._start_method != "popen":
            # A spawned worker gets no `on_exception`, and after exit code 0 its parent would hang.
            loops.call._interrupt(trainer, error)
            error.code = 128 + signal.SIGTERM
        raise error
