"""Keeps track, during `fit`, of the latest moment from which the job could go on.

A checkpoint can be saved from any hook. It holds no gradients, so its bookmark is the last moment
at which none were waiting: the present, or a mark that was made after an earlier batch.
Making a mark copies a few states on the host. It has no collective and no wait for the device.
"""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

from torch.optim.optimizer import register_optimizer_step_post_hook

from shardq8._compat.lightning import logged_metrics, strategy
from shardq8._compat.lightning.loops import FitLoops
from shardq8._compat.lightning.overrides import LeftOutOfCopies
from shardq8.comm.group import Group
from shardq8.integrations.lightning.loaders.training_data import TrainingData
from shardq8.integrations.lightning.resuming import bookmark
from shardq8.integrations.lightning.resuming.bookmark import Bookmark, Mark, Next, RankRecord
from shardq8.integrations.lightning.resuming.continuation import Continuation

_Method = Callable[..., Any]


class Progress(LeftOutOfCopies):
    """Follows one call of `fit`, and then keeps the last mark for a later save."""

    def __init__(self, trainer: Any, group: Group) -> None:
        self._trainer, self._group = trainer, group
        self._loops, self._data = FitLoops(trainer), TrainingData(trainer, group)
        self._mark: Mark | None = None
        self._now: Next | None = None
        """This is None unless the job could go on from the present. Then it says what is next."""
        self._validations: dict[int, bookmark.Randomness] = {}
        self._is_ending_batch = self._has_validated = self._is_running = False
        self._awaited: Continuation | None = None
        """This holds a resume until the loop is back at its mark. Then `_resumed` holds it."""
        self._resumed: Continuation | None = None
        self._installed = ExitStack()
        self._installed.enter_context(self._data.following())
        moments = self._loops.around(
            fit=self._run,
            train_start=self._start_training,
            epoch_start=self._start_epoch,
            batch_end=self._end_batch,
            validation=self._validate,
            validation_end=self._end_validation,
            epoch_end=self._end_epoch,
        )
        self._installed.enter_context(moments)
        if not trainer.lightning_module.automatic_optimization:  # which may bypass the strategy
            handle = register_optimizer_step_post_hook(lambda *_: self.note_step())
            self._installed.callback(handle.remove)

    def close(self) -> None:
        with self._installed:  # after an exception, a save may yet follow
            self._mark, self._is_running = self._latest_mark(), False

    def expect(self, checkpoint: Mapping[str, Any], weights_only: bool | None) -> None:
        if loaded := bookmark.read(checkpoint, self._group.rank, weights_only):
            self._awaited = Continuation(loaded, self._trainer, self._group, self._data)

    def note_step(self) -> None:
        """Notes that an optimizer has stepped, so that no gradients are waiting."""
        if self._is_running and self._now in (None, "schedulers"):
            self._now = "schedulers"

    def make_bookmark(self, should_stop: bool) -> Bookmark | None:
        """Call it on every rank. Only rank 0's bookmark holds the records of all ranks."""
        if self._awaited:  # the run has not moved since it was loaded
            return self._awaited.saved | {"counts": self._loops.counts}
        if self._now == "epoch_end" and not self._trainer.interrupted:
            self._trainer.callback_metrics  # noqa: B018  reading it computes the epoch's metrics
        with self._group.together():
            record = self._own_record()
            packed = bookmark.pack(record) if record else b"none"
        ranks = bookmark.gather(packed, self._group)
        return record and Bookmark(counts=self._loops.counts, should_stop=should_stop, ranks=ranks)

    def _own_record(self) -> RankRecord | None:
        if (mark := self._mark_to_save()) is None:
            return None
        begun, validations = self._loops.batches_begun, dict(self._validations)
        if self._has_validated and self._now is None and mark["next"] == "batch":
            validations[begun] = bookmark.read_randomness(self._trainer)
        if self._resumed:
            begun = self._resumed.undo_repeats(begun)
        metrics = logged_metrics.latest(self._trainer)
        return RankRecord(mark=mark, metrics=metrics, batches_begun=begun, validations=validations)

    def _latest_mark(self) -> Mark | None:
        now = self._now
        if not self._is_running:
            return self._mark
        if now == "schedulers" and self._loops.is_after_schedulers:
            now = "batch_end"
        if now is None and self._loops.is_in_last_hooks_of_batch and not self._holds_gradients():
            now = "batch_end"
        return self._make_mark(now) if now else self._mark

    def _mark_to_save(self) -> Mark | None:
        mark = self._latest_mark()
        if not (mark and self._is_running) or mark["counters"]["is_last_batch"]:
            return mark
        if mark["next"] in ("epoch", "epoch_end"):
            return mark
        return mark | {"data": self._data.anchored_now(mark["data"])}

    def _make_mark(self, following: Next) -> Mark:
        is_in_batch = following in ("schedulers", "batch_end") and not self._has_validated
        return Mark(
            next=following,
            validates=is_in_batch and self._loops.is_validation_scheduled,
            counters=self._loops.counters,
            randomness=bookmark.read_randomness(self._trainer),
            data=self._data.place(),
            totals=logged_metrics.totals(self._trainer),
        )

    def _set_mark(self, following: Next) -> None:
        self._mark, self._now, self._validations = self._make_mark(following), None, {}

    def _holds_gradients(self) -> bool:
        """Whether gradients are waiting, given that no optimizer has stepped in this batch."""
        if self._trainer.lightning_module.automatic_optimization:
            return self._loops.is_accumulating
        return not all(map(strategy.is_mock, self._trainer.optimizers))

    def _run(self, run: _Method) -> None:
        if self._awaited and not self._awaited.set_counters():
            self._awaited = None
        was_running, self._is_running = self._is_running, True  # a tuner may run the loop within it
        run()
        if not was_running:  # Lightning is about to close the loaders
            self._mark, self._is_running = self._mark_to_save(), False

    def _start_training(self, start: _Method) -> None:
        if not self._loops.is_resuming:
            self._now = "epoch"
        start()
        if resume := self._awaited:
            resume.start_training()
            if resume.is_in_epoch:
                return
            self._awaited = None
        if not self._loops.is_resuming:  # else an older checkpoint's epoch may be half done
            self._set_mark("epoch")

    def _start_epoch(self, start: _Method, *args: Any) -> None:
        start(*args)
        if (resume := self._awaited) is None:
            self._set_mark("batch")
            return
        self._installed.callback(resume.close)
        resume.enter_epoch()  # a save on an exception in here keeps the bookmark that was loaded
        self._resumed, self._awaited = resume, None
        if resume.is_in_batch:
            self._now = "batch_end"
            resume.end_batch()
        else:
            self._set_mark("batch")
            self._validations = dict(resume.validations)

    def _end_batch(self, end: _Method, *args: Any) -> None:
        is_whole = self._now is not None or not self._holds_gradients()
        self._now, self._is_ending_batch = "batch_end" if is_whole else None, True
        if self._resumed:
            self._resumed.undo_repeats(self._loops.batches_begun)
        end(*args)
        if self._now:
            self._set_mark("batch")
        elif is_whole and self._mark:  # it has validated only because it was told to stop
            self._mark = self._mark | {"next": "batch", "counters": self._loops.counters}
        elif self._has_validated:
            self._validations[self._loops.batches_begun] = bookmark.read_randomness(self._trainer)
        self._is_ending_batch = self._has_validated = False

    def _validate(self, validate: _Method) -> Any:
        if not self._is_ending_batch:  # the sanity check
            return validate()
        if self._resumed and self._resumed.skips_validation():
            return []
        if self._now:
            self._set_mark("batch_end")
        return validate()

    def _end_validation(self, end: _Method) -> None:
        """Counts a validation as done before its last hooks run, since these may save."""
        if self._is_ending_batch and (mark := self._mark):
            is_this_batch = mark["counters"]["all_batches"] == self._loops.counters["all_batches"]
            if is_this_batch and mark["validates"]:
                self._now = "batch_end"
            self._has_validated = self._now is not None or not is_this_batch
        end()

    def _end_epoch(self, end: _Method) -> None:
        # An epoch that `max_steps` or `should_stop` cuts short goes on in a run that resumes it.
        is_over = self._loops.has_taken_last_batch
        is_cut_short = not is_over and self._loops.epoch_is_over
        if not is_cut_short:
            self._now = "epoch_end" if is_over else "epoch"
        elif self._mark:
            self._mark = self._mark | {"was_cut_short": True}
        if resumed := self._resumed:
            self._resumed = None
            resumed.end_epoch(end)
        else:
            end()
        if not is_cut_short:
            self._set_mark("epoch")
