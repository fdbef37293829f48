"""The Trainer's loop over epochs, the loop over batches inside it, and their counters."""

import importlib
from collections.abc import Callable, Mapping
from typing import Any, TypedDict

from shardq8._compat.lightning.overrides import Overrides

_PROGRESS = ("epoch_progress", "epoch_loop.batch_progress")


class Counters(TypedDict):
    epoch: int
    """This is the epoch under way, or between two epochs the next."""
    batches: int
    """So many batches of this epoch are done."""
    all_batches: int
    is_last_batch: bool
    logged_steps: int
    loaded_in_epoch: float
    """`train_dataloader` was last called in this epoch."""


def counts_in(checkpoint: Mapping[str, Any]) -> tuple[int, int]:
    """Returns how many epochs and batches had begun, by Lightning's own record."""
    loop = checkpoint["loops"]["fit_loop"]
    epochs, batches = (loop[key]["total"]["ready"] for key in _PROGRESS)
    return epochs, batches


def counters_in(checkpoint: Mapping[str, Any], loaded_in_epoch: float) -> Counters:
    """Reads the counters of a checkpoint that was saved between two batches."""
    loop = checkpoint["loops"]["fit_loop"]
    epochs, batches = (loop[key] for key in _PROGRESS)
    return Counters(
        epoch=epochs["current"]["completed"],
        batches=batches["current"]["ready"],
        all_batches=batches["total"]["ready"],
        is_last_batch=batches["is_last_batch"],
        logged_steps=loop["epoch_loop.state_dict"]["_batches_that_stepped"],
        loaded_in_epoch=loaded_in_epoch,
    )


class FitLoops:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._epochs, self._batches = trainer.fit_loop, trainer.fit_loop.epoch_loop

    def around(self, **wrappers: Callable[..., Any]) -> Overrides:
        """Each wrapper is called with the method that it names, and then with its arguments."""
        methods = {
            # It runs once the checkpoint is restored and the signal handlers are in place.
            "loop": (self._trainer, "_run_stage"),
            "fit": (self._epochs, "run"),
            "train_start": (self._epochs, "on_run_start"),
            "epoch_start": (self._batches, "on_run_start"),
            "sigterm_check": (self._batches, "_broadcast_sigterm_tensor"),
            # It follows `on_train_batch_end`, and holds validation and the plateau schedulers.
            "batch_end": (self._batches, "on_advance_end"),
            "is_validation_due": (self._batches, "_should_check_val_fx"),
            "is_accumulating": (self._batches, "_should_accumulate"),
            "validation": (self._batches.val_loop, "run"),
            "validation_end": (self._batches.val_loop, "_on_evaluation_end"),
            "schedulers": (self._batches, "update_lr_schedulers"),
            "epoch_end": (self._epochs, "on_advance_end"),
            "train_end": (self._epochs, "on_run_end"),
        }
        overrides = Overrides()
        for moment, wrapper in wrappers.items():
            owner, name = methods[moment]
            overrides.add(owner, **{name: wrapper})
        return overrides

    @property
    def counts(self) -> tuple[int, int]:
        """So many epochs and batches have begun. `counts_in` reads the same from a checkpoint."""
        return self._epochs.epoch_progress.total.ready, self._batches.batch_progress.total.ready

    @property
    def counters(self) -> Counters:
        """The present counters, in which a batch that is under way counts as done."""
        progress = self._batches.batch_progress
        return Counters(
            epoch=self._epochs.epoch_progress.current.processed,
            batches=progress.current.ready,
            all_batches=progress.total.ready,
            is_last_batch=self.has_taken_last_batch,
            logged_steps=self._batches._batches_that_stepped,
            loaded_in_epoch=self._epochs._last_train_dl_reload_epoch,
        )

    def set_counters(self, counters: Counters, in_epoch: bool) -> None:
        epochs, batches = self._epochs.epoch_progress, self._batches.batch_progress
        for tracker in (epochs.current, epochs.total):
            tracker.ready = tracker.started = counters["epoch"] + in_epoch
            tracker.processed = tracker.completed = counters["epoch"]
        for tracker, count in (
            (batches.current, counters["batches"]),
            (batches.total, counters["all_batches"]),
        ):
            tracker.ready = tracker.started = tracker.processed = tracker.completed = count
        batches.is_last_batch = counters["is_last_batch"]
        self._batches._batches_that_stepped = counters["logged_steps"]

    def set_loaded_in_epoch(self, epoch: float) -> None:
        self._epochs._last_train_dl_reload_epoch = epoch

    def close_the_open_step(self, has_stepped: bool) -> None:
        """Counts or forgets an optimizer step that Lightning had begun when it saved."""
        automatic = self._batches.automatic_optimization.optim_progress.optimizer.step
        for steps in (automatic, self._batches.manual_optimization.optim_step_progress):
            if has_stepped and steps.total.ready > steps.total.completed:
                steps.increment_completed()
            steps.total.ready = steps.total.completed

    def forget_restart(self, in_epoch: bool, has_begun: bool) -> None:
        """Stops Lightning from guessing what is left of the epoch, since the bookmark says so.

        It calls `on_train_epoch_start` unless the epoch `has_begun`.
        """
        for loop in (self._epochs, self._batches, self._batches.val_loop):
            loop.on_iteration_done()
        if in_epoch:
            points = importlib.import_module(type(self._epochs).__module__).RestartStage
            point = points.RESTARTED_MID_EPOCH if has_begun else points.RESTARTED_ON_EPOCH_START
            self._epochs._restart_stage = point

    @property
    def is_resuming(self) -> bool:
        return self._epochs.is_resuming

    @property
    def batches_begun(self) -> int:
        """The number of batches, in all epochs, whose `training_step` has been called."""
        progress = self._batches.batch_progress
        return progress.total.ready - (progress.current.ready - progress.current.started)

    @property
    def is_after_schedulers(self) -> bool:
        """Whether the batch under way has reached its schedulers, which its last hooks follow."""
        current = self._batches.batch_progress.current
        return current.processed == current.ready

    @property
    def is_in_last_hooks_of_batch(self) -> bool:
        current = self._batches.batch_progress.current
        return current.completed < current.processed == current.ready

    @property
    def is_accumulating(self) -> bool:
        return self._batches._should_accumulate()

    @property
    def has_taken_last_batch(self) -> bool:
        return self._batches._num_ready_batches_reached()

    @property
    def epoch_is_over(self) -> bool:
        stops_early = self._trainer.should_stop and self._epochs._can_stop_early
        return self._batches._is_training_done or stops_early

    @property
    def is_validation_scheduled(self) -> bool:
        """Lightning also validates when it is told to stop, which a job that goes on would not."""
        should_stop, self._trainer.should_stop = self._trainer.should_stop, False
        try:
            return self._batches._should_check_val_fx(self._epochs._data_fetcher)
        finally:
            self._trainer.should_stop = should_stop

    def step_schedulers(self, interval: str) -> None:
        self._batches.update_lr_schedulers(interval, update_plateau_schedulers=False)

    def step_plateau_schedulers_of_last_epoch(self) -> None:
        current = self._epochs.epoch_progress.current
        current.completed -= 1
        try:
            self._batches.update_lr_schedulers("epoch", update_plateau_schedulers=True)
        finally:
            current.completed += 1

    def end_batch(self) -> None:
        self._batches.on_advance_end(self._epochs._data_fetcher)
