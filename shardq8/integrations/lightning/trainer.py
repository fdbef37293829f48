"""The Trainer's strategy, under any of Lightning's import names."""

import dataclasses
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

from torch.optim import Optimizer

from shardq8.distributed import api, backward_step, meta
from shardq8.distributed.fsdp.layout import FsdpLayout
from shardq8.distributed.settings import Settings
from shardq8.distributed.wrappers import LocalModel
from shardq8.integrations.lightning import private, whole_scalars
from shardq8.integrations.lightning.checkpointing import CheckpointingStrategy, real_optimizers
from shardq8.integrations.lightning.overrides import overridden


def _refuse_weight_averaging(callbacks: Sequence[Any]) -> None:
    loaded = map(sys.modules.get, ("lightning.pytorch.callbacks", "pytorch_lightning.callbacks"))
    kinds = [(each.WeightAveraging, each.StochasticWeightAveraging) for each in loaded if each]
    for callback in callbacks:
        if isinstance(callback, tuple(kinds)):
            raise ValueError(
                f"{type(callback).__name__} keeps a whole copy of the weights, which stage 3 "
                "never has. Use stage=2."
            )


class TrainerStrategy(CheckpointingStrategy):
    _whole_scalars: ExitStack | None = None

    def setup(self, trainer: Any) -> None:
        self._set_up_checkpoints(trainer)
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
        self._load_deferred_weights()

    @property
    def optimizers(self) -> list[Optimizer]:
        return super().optimizers

    @optimizers.setter
    def optimizers(self, optimizers: list[Optimizer]) -> None:
        """Lightning assigns those of `configure_optimizers`, and a callback may assign others."""
        if new := [each for each in real_optimizers(optimizers) if api.awaits(self.model, each)]:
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

    def teardown(self) -> None:
        try:
            self._finish_checkpoints()
        finally:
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
