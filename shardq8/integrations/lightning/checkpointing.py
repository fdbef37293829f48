"""How the Trainer's strategy saves, loads and answers signals."""

import functools
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.optim import Optimizer

from shardq8._compat.lightning import features, model_checkpoints
from shardq8._compat.lightning.overrides import Overrides, override_for_good
from shardq8._compat.lightning.strategy import is_mock
from shardq8.checkpoint import peers, reading, restoring, save
from shardq8.checkpoint.background import BACKGROUND
from shardq8.checkpoint.format import sealed
from shardq8.errors import CheckpointError
from shardq8.integrations.lightning.common import CommonStrategy
from shardq8.integrations.lightning.resuming import bookmark
from shardq8.integrations.lightning.resuming.progress import Progress
from shardq8.integrations.lightning.saving import paths, save_call
from shardq8.integrations.lightning.saving.preemption import Preemption
from shardq8.optim.shard_set import require_finished_steps
from shardq8.parallel.zero1.ddp import Stage1Model

_ORDER = "shardq8_gradient_order"


def _inner(optimizer: Any) -> Optimizer:
    wrapped = any(cls.__name__ == "LightningOptimizer" for cls in type(optimizer).__mro__)
    return optimizer.optimizer if wrapped else optimizer


def real_optimizers(optimizers: Sequence[Optimizer]) -> list[Optimizer]:
    return [_inner(each) for each in optimizers if not is_mock(each)]


class CheckpointingStrategy(CommonStrategy):
    _preemption: Preemption | None = None
    _progress: Progress | None = None
    _during_fit: Overrides | None = None
    _may_resume = False
    """Only the first load resumes. A later one is a tuner's, which puts back what it found."""
    _loading_from = ""
    _weights_only: bool | None = None
    _load_once_sharded: Callable[[], None] | None = None
    _saved_optimizers = 0
    _undo: tuple[restoring.Undo, ...] = ()

    @property
    def _trainer(self) -> Any:
        assert self.lightning_module is not None
        return self.lightning_module.trainer

    @functools.cached_property
    def _joint_save(self) -> save_call.JointSave:
        return save_call.JointSave()

    def setup_distributed(self) -> None:
        if self._is_one_process:
            self.set_world_ranks()
        else:
            super().setup_distributed()
            self._group.meet("Setting up the Trainer")
        trainer = self._trainer
        if features.has(trainer, features.AGREEING_ON_A_PATH):
            model_checkpoints.revise_checkpoint_path(trainer, self._start_resuming)
        override_for_good(trainer, "save_checkpoint", self._save_on_all_ranks)  # also after `fit`
        self._may_resume = trainer.state.fn == "fit"
        # This early, since a hook may ask for the training data before the strategy is set up.
        if trainer.state.fn == "fit" and features.has(trainer, features.RESUMING):
            self._progress = Progress(trainer, self._group)

    def _start_resuming(self, start: Callable[..., None], path: Any = None, **options: Any) -> None:
        start(paths.agreed_path(path, self._group), **options)

    def _set_up_checkpoints(self, trainer: Any) -> None:
        save_call.check_io(self, self.checkpoint_layout)
        self._may_resume = False
        if features.has(trainer, features.SIGNALS):
            self._preemption = Preemption(trainer, self._group)
        if trainer.state.fn == "fit":
            self._during_fit = Overrides()
            model_checkpoints.mend(self._during_fit, trainer, paths.link, bool(self._progress))

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        BACKGROUND.poll()

    def optimizer_step(self, *args: Any, **kwargs: Any) -> Any:
        result = super().optimizer_step(*args, **kwargs)
        if self._progress:
            self._progress.note_step()
        return result

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        return self._own_state(_inner(optimizer))

    @property
    def _is_answering_a_signal(self) -> bool:
        return bool(self._preemption and self._preemption.is_answering)

    def _save_on_all_ranks(self, call: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        is_interrupted = self._trainer.interrupted and not self._is_answering_a_signal
        self._joint_save.around(lambda: call(*args, **kwargs), self._group, is_interrupted)

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None
    ) -> None:
        assert self.lightning_module is not None
        group, on_signal = self._group, self._is_answering_a_signal
        with self._joint_save.reach_the_strategy(group):
            require_finished_steps([self.lightning_module])
            if checkpoint.get("optimizer_states") == [] and group.size < self.world_size:
                warnings.warn(
                    "After a spawn or fork this process has the weights alone. To resume, use a "
                    "checkpoint that a callback saved during fit.",
                    stacklevel=3,
                )
        checkpoint = {**checkpoint, **self._bookmark_for(checkpoint)}
        alike = save.replicated_weights(self.lightning_module)
        background = save_call.current().background
        background = background and not (on_signal or self._trainer.interrupted)
        self._write(checkpoint, filepath, storage_options, alike, background)

    def _bookmark_for(self, checkpoint: Mapping[str, Any]) -> dict[str, Any]:
        # Rank 0 decides, since a hook may have changed the checkpoint there alone.
        if not (self._progress and self._group.rank_zeros("optimizer_states" in checkpoint)):
            return {}
        # Whoever resumes from an ordinary checkpoint of a job that was stopping wants to train on.
        should_stop = self._is_answering_a_signal and bool(self._trainer.should_stop)
        mark = self._progress.make_bookmark(should_stop)
        order = self.model.gradient_order if isinstance(self.model, Stage1Model) else None
        return {key: each for key, each in ((bookmark.KEY, mark), (_ORDER, order)) if each}

    def on_exception(self, exception: BaseException) -> None:
        super().on_exception(exception)
        self._undo, self._load_once_sharded = (), None

    def remove_checkpoint(self, filepath: Any) -> None:
        if save_call.has_own_io(self):
            super().remove_checkpoint(filepath)
        elif self.is_global_zero:
            save.remove(filepath)

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> Any:
        self._group.meet("Loading the Trainer's checkpoint")
        self._loading_from, self._weights_only = os.fspath(checkpoint_path), weights_only
        content = self._read(checkpoint_path, weights_only)
        with sealed.blaming(self._loading_from):
            if not isinstance(content, Mapping) or "pytorch-lightning_version" not in content:
                raise CheckpointError("no Trainer saved it. Use shardq8.load or load_state_dict")
        self._saved_optimizers = len(content.get("optimizer_states", ()))
        return reading.detach(content, but=("state_dict", "optimizer_states"))

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        if self._progress and self._may_resume:
            with self._group.together(), sealed.blaming(self._loading_from):
                self._progress.expect(checkpoint, self._weights_only)
        load = functools.partial(self._load_weights, checkpoint, strict)
        if self._config.shards_weights and self.model is self.lightning_module:
            self._load_once_sharded = load
        else:
            load()

    def _load_weights(self, checkpoint: Mapping[str, Any], strict: bool) -> None:
        module = self.lightning_module
        assert module is not None
        # The optimizers, which may yet refuse the checkpoint, do not exist until later.
        in_fit = self._trainer.state.fn == "fit" and "optimizer_states" in checkpoint
        undo = (restoring.Undo(module),) if in_fit else ()
        weights = [(module, checkpoint["state_dict"])]
        restoring.restore(self._loading_from, self._group, weights, strict=strict, copies=undo)
        self._undo = undo

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        undo, self._undo = self._undo, ()
        with restoring.undoing(undo):
            with sealed.blaming(self._loading_from):
                models: list[Any] = [self.lightning_module]
                optimizers = real_optimizers(self.optimizers)
                states = checkpoint["optimizer_states"]
                if len(states) < self._saved_optimizers:  # a hook wants the others to start afresh
                    optimizers = optimizers[: len(states)]
                pairs = restoring.pair_optimizers(optimizers, states)
                pairs = [
                    (each, peers.in_optimizer_order(saved, each, models)) for each, saved in pairs
                ]
            restoring.restore(self._loading_from, self._group, optimizers=pairs)
        if isinstance(self.model, Stage1Model):
            self.model.resume_in_order(checkpoint.get(_ORDER, ()))

    def _finish_checkpoints(self) -> None:
        try:
            BACKGROUND.wait()
        finally:
            installed: list[Any] = [self._preemption, self._during_fit, self._progress]
            for each in filter(None, installed):
                each.close()
            self._preemption = self._during_fit = (
                None  # a save after `fit` still needs the progress
            )
