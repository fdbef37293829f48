"""Lightning's handling of SIGTERM and of SLURM's requeue signal."""

import signal
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from shardq8._compat.lightning import model_checkpoints
from shardq8._compat.lightning.features import LIGHTNING
from shardq8._compat.lightning.overrides import Overrides


class Signals:
    """Lightning answers a signal as soon as it arrives. These methods can do so later."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._connector = trainer, trainer._signal_connector

    def handled_by(self, requeue: Callable[..., None], sigterm: Callable[..., None]) -> Overrides:
        """Lightning still decides which signals to catch, and calls the user's own handlers."""
        handlers = {"_slurm_sigusr_handler_fn": requeue, "_sigterm_notifier_fn": sigterm}
        return Overrides().add(self._connector, **handlers)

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
        model_checkpoints.save_before_leaving(trainer)
        loops = sys.modules[type(trainer.fit_loop).__module__]  # under either of Lightning's names
        error = loops.SIGTERMException()
        if trainer.strategy.launcher and trainer.strategy._start_method != "popen":
            # A spawned worker gets no `on_exception`, and after exit code 0 its parent would hang.
            loops.call._interrupt(trainer, error)
            error.code = 128 + signal.SIGTERM
        raise error
