"""A Trainer with sharded 8-bit state, whose checkpoints survive a killed save."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import optim
from transformers import Trainer

from shardq8._compat.transformers_private import TrainerInternals, require_trainer_internals
from shardq8._log import log
from shardq8._text import printable
from shardq8.checkpoint import reading, restoring, save
from shardq8.comm.group import Group
from shardq8.config import Config
from shardq8.errors import CheckpointError
from shardq8.integrations.transformers import (
    accelerator,
    converting,
    refusals,
    saves,
    state_files,
)
from shardq8.optim.optimizer import Optimizer8bit

_ADAMS = (optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam)
_EVERY_RANK_SHOULD_SAVE = "A callback that sets control.should_save must do so on all of them."


def adapt(trainer: Any, config: Config) -> None:
    if not isinstance(trainer, Trainer):
        raise TypeError(
            "shardq8.transformers.shard takes a Trainer or an Accelerator that you have "
            f"constructed, not a {type(trainer).__name__}. For a model, use shardq8.shard."
        )
    require_trainer_internals(Trainer)
    if trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled:
        refusals.check_fsdp_or_deepspeed(trainer, config)
        accelerator.insert_class(trainer, ConvertingTrainer)
    else:
        refusals.check_trainer(trainer, config)
        if (size := trainer.args.ddp_bucket_cap_mb) is not None:  # Accelerate drops one of 25
            config = config.with_ddp_options({"bucket_cap_mb": size, **config.ddp_options})
        accelerator.adapt(trainer.accelerator, config)
        accelerator.insert_class(trainer, ShardedTrainer)
    trainer.shardq8 = config


class _Common(TrainerInternals, Trainer):  # type: ignore[misc]
    shardq8: Config
    optimizer_cls_and_kwargs: tuple[Any, dict[str, Any]] | None
    _hidden_limit: int | None = None

    @property
    def _ranks(self) -> Group:
        return accelerator.ranks_of(self.accelerator)

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        group, output_dir = self._ranks, Path(self.args.output_dir)
        group.meet("trainer.train")
        with group.together():
            if self.args.should_save:
                saves.settle(output_dir)
        if resume_from_checkpoint:
            with group.together():
                found = _to_resume(resume_from_checkpoint, output_dir) if group.rank == 0 else None
            if resume_from_checkpoint is True:
                resume_from_checkpoint = str(output_dir / group.rank_zeros(found))
        return super().train(resume_from_checkpoint, *args, **kwargs)

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        """Passes the learning rate to `optimizer_cls_and_kwargs`, which the Trainer does not."""
        given = self.optimizer_cls_and_kwargs
        if given and isinstance(cls := given[0], type) and _takes_lr(cls):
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
    def _around_save(self, checkpoint: Path) -> Iterator[None]:
        group, limit = self._ranks, self.args.save_total_limit
        group.meet("The Trainer's save", way_out=_EVERY_RANK_SHOULD_SAVE)
        with group.together():
            if self.args.should_save:
                saves.make_way(checkpoint)
        # This turns the Trainer's own rotation off.
        self._hidden_limit, self.args.save_total_limit = limit, None
        try:
            yield
        finally:
            self._hidden_limit, self.args.save_total_limit = None, limit
        with group.together():
            if self.args.should_save:
                saves.sync(checkpoint)
                saves.settle(checkpoint.parent)
                if limit is not None and limit > 0:
                    saves.rotate(checkpoint, limit, self.state.best_model_checkpoint)

    def save_model(self, *args: Any, **kwargs: Any) -> None:
        """Shows the user's `save_total_limit` again, since the arguments are saved too."""
        limit = self.args.save_total_limit
        self.args.save_total_limit = self._hidden_limit or limit
        try:
            super().save_model(*args, **kwargs)
        finally:
            self.args.save_total_limit = limit

    def _before_last_file(self, checkpoint: Path) -> None:
        self._ranks.everyones(None)  # each rank writes its own random state
        if self.args.should_save:
            saves.sync(checkpoint)


def _takes_lr(cls: type) -> bool:
    """Whether `lr` is an ordinary learning rate to this class. To Prodigy, say, it is not."""
    return issubclass(cls, Optimizer8bit) or cls in vars(optim).values()


def _to_resume(choice: Any, output_dir: Path) -> str:
    """Returns the name of the folder to resume from, and refuses one that is unfinished."""
    if choice is True:
        return saves.newest_checkpoint(output_dir).name
    if Path(choice).is_dir() and not saves.is_finished(Path(choice)):
        raise CheckpointError(
            f"Cannot resume from {printable(choice)}: it has no whole {saves.TRAINER_STATE}, so "
            "it is no checkpoint or its save did not finish. resume_from_checkpoint=True takes the "
            "newest finished one."
        )
    return Path(choice).name


class ShardedTrainer(_Common):
    """A Trainer whose Accelerator shards, and whose checkpoints hold the state of all ranks."""

    _before_resuming: list[restoring.Undo]

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        refusals.check_trainer(self, self.shardq8)  # the arguments may have been changed
        # The Trainer loads the weights before there is an optimizer, which may refuse its state.
        copies = [restoring.Undo(self.model, with_frozen=False)] if resume_from_checkpoint else []
        self._before_resuming = copies
        try:
            with restoring.undoing(copies):
                return super().train(resume_from_checkpoint, *args, **kwargs)
        finally:
            copies.clear()

    @contextlib.contextmanager
    def _around_run(self) -> Iterator[None]:
        """Releases the model after each run, so that anything else can train it next."""
        if not isinstance(self.accelerator, accelerator.ShardedAccelerator):
            accelerator.adapt(self.accelerator, self.shardq8)  # each trial of a search has its own
        self.model_wrapped = self.model
        try:
            yield
        finally:
            self.accelerator.shardq8.release()
            self.model_wrapped = self.model

    def _save_state(self, checkpoint: Path) -> None:
        state_files.write(self.optimizer, checkpoint / saves.OPTIMIZER, self._ranks)
        schedule = self.lr_scheduler.state_dict()
        save.write(schedule, saves.at(checkpoint / saves.SCHEDULER).path, self._ranks, "single")

    def _load_state(self, checkpoint: Path) -> None:
        group, paths = self._ranks, (checkpoint / saves.OPTIMIZER, checkpoint / saves.SCHEDULER)
        if any(group.everyones(any(path.exists() for path in paths))):
            schedule = reading.detach(reading.read(saves.at(paths[1]).path, group).content)
            with state_files.loading(self.optimizer, paths[0], group):
                self.lr_scheduler.load_state_dict(schedule)
        elif group.rank == 0:  # as after save_only_model
            log.warning(
                "%s has no optimizer state or schedule: both start afresh.", printable(checkpoint)
            )
        self._before_resuming.clear()


class ConvertingTrainer(_Common):
    """A Trainer in its FSDP2 or DeepSpeed mode, in which that library shards and saves."""

    @contextlib.contextmanager
    def _around_run(self) -> Iterator[None]:
        """Adapts the Accelerator, of which each trial of a search may have a new one."""
        accelerator.insert_class(self.accelerator, converting.ConvertingAccelerator)
        self.accelerator.shardq8 = self.shardq8
        yield
