"""Brings a Trainer back to the mark in its checkpoint, and does what was left to do there."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

from torch import Tensor

from shardq8._compat.lightning import features, fetching, logged_metrics
from shardq8._compat.lightning.loops import FitLoops
from shardq8._compat.lightning.overrides import Overrides
from shardq8._log import log
from shardq8._text import printable
from shardq8.comm.group import Group
from shardq8.integrations.lightning.loaders.training_data import DataPlace, TrainingData
from shardq8.integrations.lightning.resuming import bookmark
from shardq8.integrations.lightning.resuming.bookmark import LoadedBookmark


class Continuation:
    """Resumes one job, by rank 0's mark. The methods stand in the order of the loop's calls."""

    def __init__(
        self, loaded: LoadedBookmark, trainer: Any, group: Group, data: TrainingData
    ) -> None:
        self.saved, self._own, self._mark = loaded.saved, loaded.own, loaded.first["mark"]
        self._trainer, self._group, self._data = trainer, group, data
        self._loops, self._counters = FitLoops(trainer), self._mark["counters"]
        self.is_in_batch = self._mark["next"] in ("schedulers", "batch_end")
        self.is_in_epoch = self.is_in_batch or self._mark["next"] == "batch"
        self._has_same_ranks = len(self.saved["ranks"]) == group.size
        self._repeats_until = loaded.first["batches_begun"]
        self.validations = self._own["validations"]
        self._lightnings_states: list[Any] = []
        self._saved_names = loaded.saved_names
        self._buffers: dict[str, Tensor] = {}
        self._for_this_epoch = Overrides()
        data.pause(self._own["mark"]["data"] if self._has_same_ranks else None)

    def set_counters(self) -> bool:
        """Restores the loops' counters. If a hook has changed them, gives up and returns False."""
        if self._loops.counts != tuple(self.saved["counts"]):
            self._data.start_as_lightning_would()
            return False
        self._loops.close_the_open_step(has_stepped=self._mark["next"] == "schedulers")
        if not 0 <= self._trainer.max_steps <= self._trainer.global_step:  # or nothing will run
            self._loops.set_counters(self._counters, self.is_in_epoch)
        return True

    def start_training(self) -> None:
        """Restores what belongs to no epoch, after `on_train_start`."""
        self._lightnings_states = fetching.TrainingLoaders(self._trainer).take_saved_states()
        has_begun = self.is_in_epoch and not self._mark.get("was_cut_short")
        self._loops.forget_restart(self.is_in_epoch, has_begun)
        self._loops.set_loaded_in_epoch(self._counters["loaded_in_epoch"])
        logged_metrics.set_latest(self._trainer, self._own["metrics"])
        if not self._has_same_ranks and self._group.rank == 0:
            log.info(
                "This checkpoint is from %d ranks and the run has %d, so shardq8 leaves the random "
                "number generators as they are.",
                len(self.saved["ranks"]),
                self._group.size,
            )
        if has_begun:
            self._tell_callbacks_the_epoch()
        if self.is_in_epoch:
            return
        self._trainer.should_stop = self.saved["should_stop"]
        if self._counters["epoch"] == 0:  # Lightning starts the first pass earlier than the others
            self._go_to_batch()
        else:
            self._go_to_end_of_epoch()
        if self._mark["next"] == "epoch_end":
            self._try("a scheduler", self._loops.step_plateau_schedulers_of_last_epoch)
        self._finish_arriving()

    def _tell_callbacks_the_epoch(self) -> None:
        """Calls `on_train_epoch_start`, which a resume skips, for the callbacks that need it."""
        known = features.module_of(self._trainer, "callbacks")
        for callback in self._trainer.callbacks:
            if isinstance(callback, known.GradientAccumulationScheduler | known.ProgressBar):
                callback.on_train_epoch_start(self._trainer, self._trainer.lightning_module)
            elif isinstance(callback, known.StochasticWeightAveraging):
                # It installs its scheduler, and in its last epoch it also resets the batch norms.
                buffers = {name: each.clone() for name, each in self._live_buffers()}
                callback.on_train_epoch_start(self._trainer, self._trainer.lightning_module)
                for name, live in self._live_buffers():
                    live.data.copy_(buffers[name])

    def enter_epoch(self) -> None:
        self._trainer.should_stop = self.saved["should_stop"]
        total, was_last = self._trainer.num_training_batches, self._counters["is_last_batch"]
        if was_last:
            self._go_to_end_of_epoch()
            done = self._counters["batches"] if total == float("inf") else total
        else:
            done = min(self._go_to_batch(), total)
        is_last = was_last or done == total
        self._counters = self._counters | {"batches": done, "is_last_batch": is_last}
        self._loops.set_counters(self._counters, in_epoch=True)
        with self._loops.around(is_accumulating=lambda _: False):
            if self._mark["next"] == "schedulers":
                self._loops.step_schedulers("step")
            if is_last and (self._mark["next"] == "schedulers" or not was_last):
                self._loops.step_schedulers("epoch")
        totals = logged_metrics.adding_to(self._trainer, self._own["mark"]["totals"])
        self._for_this_epoch.enter_context(totals)
        if self._repeats_until > self._counters["all_batches"]:
            self._buffers = {name: each.to("cpu", copy=True) for name, each in self._live_buffers()}
        self._finish_arriving()

    def _own_place(self, batches: int) -> DataPlace:
        if "loader_states" in self._own:
            return self._data.places_after(batches, self._own["loader_states"])
        return self._own["mark"]["data"]

    def _go_to_end_of_epoch(self) -> None:
        if self._has_same_ranks:
            self._data.finish_epoch(self._own_place(0))
        else:
            self._data.load_rank_zeros_states(self._lightnings_states)

    def _go_to_batch(self) -> int:
        """Moves the loaders to the mark, and returns how many of the epoch's batches are done."""
        done, first = self._counters["batches"], self._mark["data"]
        if self._has_same_ranks and not self._data.is_dealt_anew(first):
            index = first["index"] if first["places"] else done
            if self._data.resume(self._own_place(done), index):
                return done
            self._repeats_until, self.validations = 0, {}
            return 0
        self._repeats_until, self.validations = 0, {}
        if not first["places"]:
            first = self._data.places_after(done, self._own["loader_states"])
        if self._has_same_ranks:
            self._data.resume_stateful(self._own["mark"]["data"])
        else:
            self._data.load_rank_zeros_states(self._lightnings_states)
        return self._data.deal_anew(first, done)

    def _finish_arriving(self) -> None:
        if self._has_same_ranks:
            bookmark.write_randomness(self._trainer, self._own["mark"]["randomness"])
        everyones = self._group.everyones(self._data.problems)
        problems = dict.fromkeys(problem for own in everyones for problem in own)
        if problems and self._group.rank == 0:
            warnings.warn(
                f"The data cannot go on exactly where it stopped: {'; '.join(problems)}. Samples "
                "may be repeated or left out. If your own code does not see to that, give the "
                "loader state_dict and load_state_dict, and resume on as many ranks as before.",
                stacklevel=1,
            )

    def end_batch(self) -> None:
        validates = self._mark["validates"] and self._trainer.enable_validation
        with self._loops.around(
            is_validation_due=lambda *_: validates, is_accumulating=lambda _: False
        ):
            self._loops.end_batch()

    def _live_buffers(self) -> list[tuple[str, Tensor]]:
        buffers = self._trainer.lightning_module.named_buffers()
        return [(k, each) for k, each in buffers if k in self._saved_names and type(each) is Tensor]

    def undo_repeats(self, batches_begun: int) -> int:
        """Resets the buffers after a repeated batch, since saved running means already include it.

        Returns the number of batches that the buffers hold now.
        """
        if batches_begun > self._repeats_until:
            self._buffers = {}
        for name, live in self._live_buffers() if self._buffers else ():
            saved = self._buffers.get(name)
            if saved is not None and saved.shape == live.shape:
                live.data.copy_(saved)
        return max(batches_begun, self._repeats_until)

    def skips_validation(self) -> bool:
        """Whether this validation ran before the save, so that callbacks have counted it."""
        after = self.validations.get(self._loops.batches_begun)
        if after:
            bookmark.write_randomness(self._trainer, after)
        return after is not None

    def end_epoch(self, end: Callable[[], None]) -> None:
        with self._for_this_epoch as stack:
            if self._loops.counters["all_batches"] == self._counters["all_batches"]:
                schedulers = functools.partial(self._try, "a scheduler")
                stack.enter_context(self._loops.around(schedulers=schedulers))
                for owner in (*self._trainer.callbacks, self._trainer.lightning_module):
                    if owner not in self._trainer.checkpoint_callbacks:
                        name = f"{type(owner).__name__}.on_train_epoch_end"
                        stack.add(owner, on_train_epoch_end=functools.partial(self._try, name))
            end()

    def _try(self, name: str, method: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        """Turns an error into a warning, at the end of an epoch that an earlier job ran."""
        try:
            method(*args, **kwargs)
        except Exception as error:
            if self._group.rank == 0:
                warnings.warn(
                    f"The run resumed after the last batch of an epoch, and {printable(name)} "
                    f"failed at that epoch's end, so it is left out once: {error!r}. It may "
                    "need something from the epoch's batches that no checkpoint holds.",
                    stacklevel=1,
                )

    def close(self) -> None:
        self._for_this_epoch.close()
