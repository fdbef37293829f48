"""How the Trainer's strategy saves, loads and answers signals."""

import functools
import os
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.optim import Optimizer

from shardq8.checkpoint import layouts, restoring, sealed
from shardq8.checkpoint.background import BACKGROUND
from shardq8.errors import CheckpointError
from shardq8.integrations.lightning import bookmark, private, resuming, save_request
from shardq8.integrations.lightning.common import CommonStrategy
from shardq8.integrations.lightning.preemption import Preemption
from shardq8.integrations.lightning.roll_call import RollCall
from shardq8.optim.core import require_finished_steps


def _inner(optimizer: Any) -> Optimizer:
    wrapped = any(cls.__name__ == "LightningOptimizer" for cls in type(optimizer).__mro__)
    return optimizer.optimizer if wrapped else optimizer


def real_optimizers(optimizers: Sequence[Optimizer]) -> list[Optimizer]:
    return [_inner(each) for each in optimizers if not private.is_mock(each)]


class CheckpointingStrategy(CommonStrategy):
    _roll_call: RollCall | None = None
    _preemption: Preemption | None = None
    _loading_from = ""
    _load_once_sharded: Callable[[], None] | None = None
    _saved_optimizers = 0
    _undo: tuple[restoring.Undo, ...] = ()

    @property
    def _trainer(self) -> Any:
        assert self.lightning_module is not None
        return self.lightning_module.trainer

    def setup_distributed(self) -> None:
        if self._is_one_process:
            self.set_world_ranks()
        else:
            super().setup_distributed()
            self._roll_call = RollCall(self._group)
        private.revise_checkpoint_path(self._trainer, self._agreed_path)

    def _agreed_path(self, own: Any) -> Any:
        return resuming.agreed_path(own, self._group)

    def _set_up_checkpoints(self, trainer: Any) -> None:
        save_request.check_io(self, self.checkpoint_layout)
        self._preemption = Preemption(trainer, self._group)

    def _load_deferred_weights(self) -> None:
        if load := self._load_once_sharded:
            self._load_once_sharded = None
            load()

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        BACKGROUND.poll()

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        return self._shares_of(_inner(optimizer))

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None
    ) -> None:
        stopped_at = self._preemption.stopped_at if self._preemption else None
        if stopped_at and "optimizer_states" in checkpoint:
            checkpoint = {**checkpoint, bookmark.KEY: stopped_at}
        error = sys.exception() if self._roll_call and not stopped_at else None
        error = error if error and self._trainer.interrupted else None
        if error is not None and self._roll_call and not self._roll_call.all_failed():
            self.on_exception(error)
            error.add_note(
                "No checkpoint was saved on this exception: not every rank raised one, and this "
                "rank holds only its own part of the state."
            )
            raise error  # the only way past the barriers that follow in Lightning
        assert self.lightning_module is not None
        group = self._group
        with group.together():  # where a rank whose hook raised reports it
            require_finished_steps([self.lightning_module])
            if checkpoint.get("optimizer_states") == [] and group.size < self.world_size:
                warnings.warn(
                    "After a spawn or fork this process has the weights alone. To resume, use a "
                    "checkpoint that a callback saved during fit.",
                    stacklevel=3,
                )
        alike = layouts.replicated_weights(self.lightning_module)
        background = save_request.current().background and not (error or stopped_at)
        self._write(checkpoint, filepath, storage_options, alike, background)

    def on_exception(self, exception: BaseException) -> None:
        super().on_exception(exception)
        self._undo, self._load_once_sharded = (), None
        if private.raised_while_dumping(exception):
            self._group.report(exception)

    def remove_checkpoint(self, filepath: Any) -> None:
        if save_request.has_own_io(self):
            super().remove_checkpoint(filepath)
        elif self.is_global_zero:
            layouts.remove(filepath)

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> Any:
        self._loading_from = os.fspath(checkpoint_path)
        content = self._read(checkpoint_path, weights_only)
        with sealed.blaming(self._loading_from):
            if not isinstance(content, Mapping) or "pytorch-lightning_version" not in content:
                raise CheckpointError("no Trainer saved it. Use shardq8.load or load_state_dict")
        self._saved_optimizers = len(content.get("optimizer_states", ()))
        return layouts.detach(content, but=("state_dict", "optimizer_states"))

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        load = functools.partial(self._load_weights, checkpoint, strict)
        if self.stage == 3 and self.model is self.lightning_module:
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
        restoring.restore(self._loading_from, self._group, models=weights, strict=strict)
        self._undo = undo

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        undo, self._undo = self._undo, ()
        with restoring.undoing(undo):
            with sealed.blaming(self._loading_from):
                optimizers, states = (
                    real_optimizers(self.optimizers),
                    checkpoint["optimizer_states"],
                )
                if len(states) < self._saved_optimizers:  # a hook wants the others to start afresh
                    optimizers = optimizers[: len(states)]
                pairs = restoring.pair_optimizers(optimizers, states)
            restoring.restore(self._loading_from, self._group, optimizers=pairs)
        if self._preemption:
            self._preemption.resume_from = checkpoint.get(bookmark.KEY)

    def _finish_checkpoints(self) -> None:
        try:
            BACKGROUND.wait()
        finally:
            if self._preemption:
                self._preemption.close()
                self._preemption = None
