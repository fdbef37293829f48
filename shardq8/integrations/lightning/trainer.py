"""The Trainer's strategy, under any of Lightning's import names."""

import dataclasses
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from torch.optim import Optimizer

from shardq8._compat.lightning.overrides import Overrides
from shardq8._compat.lightning.strategy import keep_users_sampler
from shardq8.checkpoint import restoring
from shardq8.config import NO_CLIPPING_BY_NORM, Config
from shardq8.integrations.lightning.checkpointing import CheckpointingStrategy, real_optimizers
from shardq8.integrations.lightning.sharded_weights import ShardedWeights
from shardq8.parallel import meta_init
from shardq8.parallel.engine import engine_of, release
from shardq8.parallel.wrappers import LocalModel


class TrainerStrategy(CheckpointingStrategy):
    _sharded: ShardedWeights | None = None

    @property
    def _engine(self) -> Any:
        return engine_of(self.lightning_module)

    def setup_environment(self) -> None:
        super().setup_environment()
        if self._holds_rows and not self._sharded:
            self._sharded = ShardedWeights(self._trainer)

    def _evaluate(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self._sharded.evaluating_a_batch() if self._sharded else nullcontext():
            return step(*args, **kwargs)

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._evaluate(super().validation_step, *args, **kwargs)

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._evaluate(super().test_step, *args, **kwargs)

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._evaluate(super().predict_step, *args, **kwargs)

    def _read(self, path: Any, weights_only: bool | None) -> Any:
        content = super()._read(path, weights_only)
        return self._sharded.without_trained_weights(content) if self._sharded else content

    def setup(self, trainer: Any) -> None:
        self._set_up_checkpoints(trainer)
        if self._is_one_process:  # as under Lightning's default strategy
            keep_users_sampler(trainer)
        if self._sharded:
            self._sharded.check(self._spawns)
        if trainer.state.fn == "fit" or not (self._is_one_process or self._config.shards_weights):
            super().setup(trainer)
            return
        # DDPStrategy would broadcast the weights, which needs a process group and whole ones.
        assert self.accelerator is not None
        assert self.model is not None
        self.accelerator.setup(trainer)
        self.precision_plugin.convert_module(self.model)
        self.model_to_device()
        if self._config.shards_weights:
            self.configure_ddp()
        self.setup_precision_plugin()

    def tensor_init_context(self, empty_init: bool | None = None) -> Any:
        return self._init_context(empty_init, super().tensor_init_context)

    def model_to_device(self) -> None:
        if self._config.shards_weights:  # which moves one block at a time
            return
        assert self.model is not None
        if meta_init.has_parameters(self.model):
            raise ValueError(meta_init.NEEDS_STAGE_3)
        super().model_to_device()

    def configure_ddp(self) -> None:
        super().configure_ddp()
        if self._sharded:
            self._sharded.cast_rows()
        load, self._load_once_sharded = self._load_once_sharded, None
        if load:
            load()
        module: Any = self.lightning_module
        if self._sharded and (weights := self._sharded.shard_averages(module)) is not None:
            models, strict = [(module, weights)], module.strict_loading
            restoring.restore(self._loading_from, self._group, models=models, strict=strict)

    @property
    def optimizers(self) -> list[Optimizer]:
        return super().optimizers

    @optimizers.setter
    def optimizers(self, optimizers: list[Optimizer]) -> None:
        """Attaches the optimizers of `configure_optimizers`, and any that a callback assigns."""
        engine = self._engine if optimizers else None
        given = real_optimizers(optimizers) if engine and engine.wrapper is self.model else []
        if engine and (new := [each for each in given if not engine.is_attached(each)]):
            self._attach(engine, new)
        # After that, since Lightning's wrappers must subclass the new classes.
        super(TrainerStrategy, type(self)).optimizers.fset(self, optimizers)  # type: ignore[attr-defined]

    def block_backward_sync(self) -> Any:
        return self._engine.accumulating()

    def _config_for_job(self) -> Config:
        config, bound = super()._config_for_job(), self._trainer.gradient_clip_val
        if not (config.step_in_backward and bound and bound > 0):
            return config
        if self._trainer.gradient_clip_algorithm != "value":
            raise ValueError(NO_CLIPPING_BY_NORM)
        classes = type(self._trainer.lightning_module).__mro__
        is_custom = sum("configure_gradient_clipping" in vars(cls) for cls in classes) > 1
        if is_custom and config.clip_value is None:
            raise ValueError(
                "With step_in_backward=True the weights change before configure_gradient_clipping "
                "is called, so it cannot decide how to clip. Pass clip_value=... to clip on every "
                "step, or leave step_in_backward out."
            )
        if config.clip_value not in (None, bound):
            raise ValueError(
                f"clip_value={config.clip_value} and gradient_clip_val={bound} differ. Pass one."
            )
        return dataclasses.replace(config, clip_value=bound)

    def teardown(self) -> None:
        try:
            self._finish_checkpoints()
        finally:
            if self._sharded:
                self._sharded.close()
                self._sharded = None
            release(self.model)
            if isinstance(self.model, LocalModel):
                self.model = self.lightning_module
            module = self.lightning_module
            # A sharded model trains only where its rows are, so they stay there.
            # Moving a meta model would fail, and hide the error that ended the job.
            with Overrides() as overrides:
                if module is not None and (self._engine or meta_init.has_parameters(module)):
                    overrides.add(module, cpu=lambda _: module)
                super().teardown()
