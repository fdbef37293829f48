"""A Trainer whose Accelerator shards, and whose checkpoints hold the state of all ranks."""

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import optim
from transformers import Trainer

from shardq8._log import log
from shardq8.checkpoint import layouts, reading
from shardq8.checkpoint.storage import Location
from shardq8.comm.group import Group
from shardq8.integrations.transformers import (
    accelerator,
    folder,
    refusals,
    state_files,
    subclassing,
)
from shardq8.integrations.transformers.private import TrainerInternals
from shardq8.optim.base import Optimizer8bit

_ADAMS = (optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam)


def adapt(trainer: Any, request: accelerator.Request) -> None:
    if not isinstance(trainer, Trainer):
        raise TypeError(
            "shardq8.transformers.shard takes a Trainer or an Accelerator that you have "
            f"constructed, not a {type(trainer).__name__}. For a model, use shardq8.shard."
        )
    refusals.check_arguments(trainer.args, request.settings)
    if (size := trainer.args.ddp_bucket_cap_mb) is not None:  # Accelerate drops one of 25
        options = {"bucket_cap_mb": size, **request.ddp_options}
        request = dataclasses.replace(request, ddp_options=options)
    accelerator.adapt(trainer.accelerator, request)
    subclassing.insert(trainer, ShardedTrainer)


class ShardedTrainer(TrainerInternals, Trainer):  # type: ignore[misc]
    optimizer_cls_and_kwargs: tuple[Any, dict[str, Any]] | None
    _last_saved: Path | None = None

    @property
    def _ranks(self) -> Group:
        return self.accelerator.shardq8.group

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        refusals.check_arguments(self.args, self.accelerator.shardq8.request.settings)
        if resume_from_checkpoint is True:
            resume_from_checkpoint = self._newest_finished()
        return super().train(resume_from_checkpoint, *args, **kwargs)

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        """The Trainer gives a class in `optimizer_cls_and_kwargs` nothing but the weight decay."""
        given = self.optimizer_cls_and_kwargs
        if given and isinstance(cls := given[0], type) and issubclass(cls, Optimizer8bit):
            settings = {"lr": self.args.learning_rate}
            if issubclass(cls, _ADAMS):
                betas = self.args.adam_beta1, self.args.adam_beta2
                settings |= {"betas": betas, "eps": self.args.adam_epsilon}
            self.optimizer_cls_and_kwargs = cls, settings | given[1]
        try:
            return super().create_optimizer(*args, **kwargs)
        finally:
            self.optimizer_cls_and_kwargs = given

    @contextlib.contextmanager
    def _around_run(self) -> Iterator[None]:
        """Between runs the model has no hooks of ours, so anything else can train it."""
        self.model_wrapped, self._last_saved = self.model, None
        try:
            yield
        finally:
            self.accelerator.shardq8.release()
            self.model_wrapped = self.model

    def _newest_finished(self) -> str:
        """The Trainer would take the newest folder, even one whose save was killed."""
        output_dir, name = Location.of(self.args.output_dir), None
        with self._ranks.together():
            for each in folder.checkpoints(output_dir) if self._ranks.rank == 0 else ():
                if folder.finished_step(output_dir / each) is not None:
                    name = each
                    break
                log.warning(f"shardq8 passes over {output_dir / each}, whose save did not finish.")
        if (name := self._ranks.rank_zeros(name)) is None:
            raise ValueError(
                f"There is no finished checkpoint in {output_dir}. To start afresh, leave "
                "resume_from_checkpoint out."
            )
        return str(Path(self.args.output_dir, name))

    @contextlib.contextmanager
    def _around_save(self, checkpoint: Path) -> Iterator[None]:
        with self._ranks.together():
            # While an earlier run's folder is overwritten, it must not pass for a finished one.
            if self.args.should_save and checkpoint != self._last_saved:
                (checkpoint / folder.TRAINER_STATE).unlink(missing_ok=True)
        yield
        self._last_saved = checkpoint
        self._wait_for_ranks()

    def _wait_for_ranks(self) -> None:
        self._ranks.everyones(None)

    def _save_state(self, checkpoint: Path) -> None:
        state_files.save(self.optimizer, checkpoint / folder.OPTIMIZER, self._ranks)
        schedule = self.lr_scheduler.state_dict()
        layouts.write(schedule, checkpoint / folder.SCHEDULER, self._ranks, "single")

    def _load_state(self, checkpoint: Path) -> None:
        paths = checkpoint / folder.OPTIMIZER, checkpoint / folder.SCHEDULER
        if not any(self._ranks.everyones(any(path.exists() for path in paths))):
            if self._ranks.rank == 0:  # as after save_only_model
                log.warning(f"{checkpoint} has no optimizer state or schedule: both start afresh.")
            return
        schedule = layouts.detach(reading.read(paths[1], self._ranks).content)
        state_files.load(self.optimizer, paths[0], self._ranks)
        self.lr_scheduler.load_state_dict(schedule)
