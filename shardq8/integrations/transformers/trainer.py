"""A Trainer with sharded 8-bit state, whose checkpoints survive a killed save."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import nn, optim
from transformers import PreTrainedModel, Trainer

from shardq8._compat.transformers_private import (
    TrainerInternals,
    require_trainer_internals,
    saves_as_pretrained,
    usual_param_groups,
)
from shardq8._log import log
from shardq8._text import printable
from shardq8.checkpoint import load, reading, restoring, save
from shardq8.checkpoint.export import saving as export
from shardq8.comm.group import Group
from shardq8.config import Config
from shardq8.errors import CheckpointError
from shardq8.integrations.transformers import (
    accelerator,
    converting,
    refusals,
    saves,
    state_files,
    whole_weights,
)
from shardq8.optim.optimizer import Optimizer8bit
from shardq8.parallel.blocks import find_blocks
from shardq8.parallel.wrappers import unwrapped

_ADAMS = (optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam)
_EVERY_RANK_SHOULD_SAVE = "A callback that sets control.should_save must do so on all of them."


def adapted_class(cls: type, config: Config) -> type:
    """Returns a subclass that shards before its constructor could move a whole model to a GPU."""
    if not issubclass(cls, Trainer):
        raise TypeError(
            f"Of classes, shardq8.transformers.shard takes only a Trainer's, not {cls.__name__}. "
            "Construct an Accelerator first, and pass that."
        )
    attributes = {"__module__": cls.__module__, "shardq8": config}
    return type(cls.__name__, (_AdaptsItself, cls), attributes)


class _AdaptsItself:
    shardq8: Config

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()  # type: ignore[misc]
        adapt(self, self.shardq8)


def adapt(trainer: Any, config: Config) -> None:
    if not isinstance(trainer, Trainer):
        raise TypeError(
            "shardq8.transformers.shard takes a Trainer, its class or an Accelerator, "
            f"not a {type(trainer).__name__}. For a model, use shardq8.shard."
        )
    require_trainer_internals(Trainer)
    if trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled:
        refusals.check_fsdp_or_deepspeed(trainer, config)
        accelerator.insert_class(trainer, ConvertingTrainer)
    else:
        refusals.check_trainer(trainer, config)
        if (size := trainer.args.ddp_bucket_cap_mb) is not None:  # Accelerate drops one of 25
            config = config.with_ddp_options({"bucket_cap_mb": size, **config.ddp_options})
        if config.shards_weights and trainer.args.ddp_find_unused_parameters is None:
            # The Trainer turns it on by default, and stage 3's ranks would meet at every block.
            config = config.with_ddp_options(
                {"find_unused_parameters": False, **config.ddp_options}
            )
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
        if self.shardq8.blocks:  # it raises if they fit nothing
            find_blocks(unwrapped(self.model), self.shardq8.blocks)
        if resume_from_checkpoint and self.model_init is None:
            self._shard_instead_of_moving(self.model)  # so that each rank loads only its rows
        # The Trainer loads the weights before there is an optimizer, which may refuse its state.
        copies = [restoring.Undo(self.model, with_frozen=False)] if resume_from_checkpoint else []
        self._before_resuming = copies
        try:
            with restoring.undoing(copies):
                return super().train(resume_from_checkpoint, *args, **kwargs)
        finally:
            copies.clear()

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        """Makes the same groups whether or not the model is sharded yet, so that it can resume."""
        with usual_param_groups():
            return super().create_optimizer(*args, **kwargs)

    @contextlib.contextmanager
    def _around_run(self) -> Iterator[None]:
        """Releases the model after each run, so that anything else can train it next."""
        sharding, self.model_wrapped = self._sharded_accelerator.shardq8, self.model
        try:
            yield
        finally:
            sharding.release()
            self.model_wrapped = self.model

    @property
    def _sharded_accelerator(self) -> accelerator.ShardedAccelerator:
        if not isinstance(self.accelerator, accelerator.ShardedAccelerator):
            accelerator.adapt(self.accelerator, self.shardq8)  # each trial of a search has its own
        return self.accelerator

    def _shard_instead_of_moving(self, model: nn.Module) -> bool:
        self._sharded_accelerator.shard_weights(model)
        return whole_weights.is_sharded(model)

    def _weights_to_save(self, output_dir: str) -> dict[str, Any] | None:
        """Has every rank help to save a sharded model, which the Trainer leaves to one."""
        model, args = self.model, self.args
        if not whole_weights.is_sharded(model):
            return None
        self._ranks.meet("trainer.save_model", way_out=export.EVERY_RANK_SAVES)
        with self._ranks.together():  # the Trainer would raise on the rank that writes alone
            if args.should_save:
                Path(output_dir).mkdir(parents=True, exist_ok=True)
        if args.save_on_each_node or not saves_as_pretrained(model):
            return whole_weights.on_the_host(model.state_dict(), args.should_save)
        if not args.should_save:  # the Trainer makes this call only on the rank that writes
            model.save_pretrained(output_dir, state_dict=None, is_main_process=False)
        return None

    def _load_renamed_weights(self, folder: str) -> bool:
        """The Trainer saves a mixture of experts under names that it skips when it resumes."""
        if is_pretrained := isinstance(unwrapped(self.model), PreTrainedModel):
            load.load(saves.at(folder).path, self.model, strict=False)
        return is_pretrained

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
