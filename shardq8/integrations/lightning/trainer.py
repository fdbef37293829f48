"""The Trainer's strategy, under any of Lightning's import names."""

import dataclasses
import functools
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

from torch.optim import Optimizer

from shardq8.checkpoint import layouts, restoring, sealed
from shardq8.checkpoint.background import BACKGROUND
from shardq8.distributed import api, backward_step, meta
from shardq8.distributed.fsdp_layout import FsdpLayout
from shardq8.distributed.settings import Settings
from shardq8.distributed.wrappers import LocalModel
from shardq8.errors import CheckpointError
from shardq8.integrations.lightning import bookmark, private, resuming, save_request, whole_scalars
from shardq8.integrations.lightning.common import CommonStrategy
from shardq8.integrations.lightning.overrides import overridden
from shardq8.integrations.lightning.preemption import Preemption
from shardq8.integrations.lightning.roll_call import RollCall
from shardq8.optim.core import require_finished_steps


def _inner(optimizer: Any) -> Optimizer:
    wrapped = any(cls.__name__ == "LightningOptimizer" for cls in type(optimizer).__mro__)
    return optimizer.optimizer if wrapped else optimizer


def _real(optimizers: Sequence[Optimizer]) -> list[Optimizer]:
    return [_inner(each) for each in optimizers if not private.is_mock(each)]


def _refuse_weight_averaging(callbacks: Sequence[Any]) -> None:
    loaded = map(sys.modules.get, ("lightning.pytorch.callbacks", "pytorch_lightning.callbacks"))
    kinds = [(each.WeightAveraging, each.StochasticWeightAveraging) for each in loaded if each]
    for callback in callbacks:
        if isinstance(callback, tuple(kinds)):
            raise ValueError(
                f"{type(callback).__name__} keeps a whole copy of the weights, which stage 3 "
                "never has. Use stage=2."
            )


class TrainerStrategy(CommonStrategy):
    _roll_call: RollCall | None = None
    _preemption: Preemption | None = None
    _loading_from = ""
    _load_once_sharded: Callable[[], None] | None = None
    _saved_optimizers = 0
    _whole_scalars: ExitStack | None = None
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

    def setup(self, trainer: Any) -> None:
        save_request.check_io(self, self.checkpoint_layout)
        self._preemption = Preemption(trainer, self._group)
        if self._is_one_process:  # as under Lightning's default strategy
            private.keep_users_sampler(trainer)
        if self.stage == 3 and not self._is_one_process and self._spawns:
            raise ValueError(
                "Stage 3 cannot hand sharded weights back to the process that spawned or forked "
                "the ranks. Run a script with the default start_method, or use stage=2."
            )
        if self.stage == 3 and not self._is_one_process:
            _refuse_weight_averaging(trainer.callbacks)
        if trainer.state.fn == "fit" or not (self._is_one_process or self.stage == 3):
            super().setup(trainer)
            return
        # DDPStrategy would broadcast the weights, which needs a process group and whole ones.
        assert self.accelerator is not None
        assert self.model is not None
        self.accelerator.setup(trainer)
        self.precision_plugin.convert_module(self.model)
        self.model_to_device()
        if self.stage == 3:
            self.configure_ddp()
        self.setup_precision_plugin()

    def tensor_init_context(self, empty_init: bool | None = None) -> Any:
        if self.stage == 3:
            return self._off_the_device(empty_init)
        return super().tensor_init_context(empty_init)

    def model_to_device(self) -> None:
        if self.stage == 3:  # which moves one block at a time
            return
        assert self.model is not None
        if meta.has_parameters(self.model):
            raise ValueError(meta.NEEDS_STAGE_3)
        super().model_to_device()

    def configure_ddp(self) -> None:
        super().configure_ddp()
        if self.stage == 3 and not self._whole_scalars:
            self._whole_scalars = whole_scalars.provide(self._trainer)
        if load := self._load_once_sharded:
            self._load_once_sharded = None
            load()

    @property
    def optimizers(self) -> list[Optimizer]:
        return super().optimizers

    @optimizers.setter
    def optimizers(self, optimizers: list[Optimizer]) -> None:
        """Lightning assigns those of `configure_optimizers`, and a callback may assign others."""
        if new := [each for each in _real(optimizers) if api.awaits(self.model, each)]:
            assert self.model is not None
            self._attach(self.model, new)
        # After that, since Lightning's wrappers must subclass the new classes.
        super(TrainerStrategy, type(self)).optimizers.fset(self, optimizers)  # type: ignore[attr-defined]

    @contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        """Stages 2 and 3 reduce every micro-batch, or they would hold whole gradients."""
        with super().block_backward_sync() if self.stage == 1 else api.accumulating(self.model):
            yield

    def _chosen_settings(self) -> Settings:
        settings, bound = super()._chosen_settings(), self._trainer.gradient_clip_val
        if not (settings.step_in_backward and bound and bound > 0):
            return settings
        if self._trainer.gradient_clip_algorithm != "value":
            raise ValueError(backward_step.NO_CLIPPING_BY_NORM)
        classes = type(self._trainer.lightning_module).__mro__
        is_custom = sum("configure_gradient_clipping" in vars(cls) for cls in classes) > 1
        if is_custom and settings.clip_value is None:
            raise ValueError(
                "With step_in_backward=True the weights change before configure_gradient_clipping "
                "is called, so it cannot decide how to clip. Pass clip_value=... to clip on every "
                "step, or leave step_in_backward out."
            )
        if settings.clip_value not in (None, bound):
            raise ValueError(
                f"clip_value={settings.clip_value} and gradient_clip_val={bound} differ. Pass one."
            )
        return dataclasses.replace(settings, clip_value=bound)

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
                optimizers, states = _real(self.optimizers), checkpoint["optimizer_states"]
                if len(states) < self._saved_optimizers:  # a hook wants the others to start afresh
                    optimizers = optimizers[: len(states)]
                pairs = restoring.pair_optimizers(optimizers, states)
            restoring.restore(self._loading_from, self._group, optimizers=pairs)
        if self._preemption:
            self._preemption.resume_from = checkpoint.get(bookmark.KEY)

    def teardown(self) -> None:
        try:
            BACKGROUND.wait()
        finally:
            if self._preemption:
                self._preemption.close()
                self._preemption = None
            if self._whole_scalars:
                self._whole_scalars.close()
                self._whole_scalars = None
            if self.model is not None:
                api.release(self.model)
            if isinstance(self.model, LocalModel):
                self.model = self.lightning_module
            module = self.lightning_module
            # FSDP2 computes with its shards only where they are, so they stay there.
            # Moving a meta model would fail, and hide the error that ended the run.
            stays = module is not None and (FsdpLayout.of(module) or meta.has_parameters(module))
            with overridden(module, "cpu", lambda _: module) if stays else nullcontext():
                super().teardown()
