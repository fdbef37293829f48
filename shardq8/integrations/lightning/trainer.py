"""The Trainer's strategy, under any of Lightning's import names."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

from torch import nn
from torch.optim import Optimizer

from shardq8.checkpoint import restoring
from shardq8.config import Config
from shardq8.integrations.lightning import private
from shardq8.integrations.lightning.averaging import Averaging
from shardq8.integrations.lightning.checkpointing import CheckpointingStrategy, real_optimizers
from shardq8.integrations.lightning.overrides import overridden
from shardq8.parallel import meta_init
from shardq8.parallel.engine import engine_of, release
from shardq8.parallel.wrappers import LocalModel
from shardq8.parallel.zero2 import in_backward


def _refuse_weights_among_hyperparameters(module: Any) -> None:
    """Or the first checkpoint would fail, after the training that it was to keep."""
    own = set(module.modules())
    if names := [
        k
        for k, v in module.hparams.items()
        if isinstance(v, nn.Module) and v in own and list(v.parameters())
    ]:
        raise ValueError(
            "A checkpoint would pickle the modules among the hyperparameters, whose weights stage "
            f"3 shards. They are saved anyway, so call save_hyperparameters(ignore={names!r})."
        )


class TrainerStrategy(CheckpointingStrategy):
    _stage_3_overrides: ExitStack | None = None
    _averaging: Averaging | None = None

    @property
    def _engine(self) -> Any:
        return engine_of(self.lightning_module)

    def setup_environment(self) -> None:
        super().setup_environment()
        if self._config.shards_weights and not self._is_one_process and not self._stage_3_overrides:
            self._stage_3_overrides = stack = ExitStack()
            trainer = self._trainer
            self._averaging = Averaging(trainer, stack)
            validation = trainer.fit_loop.epoch_loop.val_loop
            for loop in (
                validation,
                trainer.validate_loop,
                trainer.test_loop,
                trainer.predict_loop,
            ):
                stack.enter_context(overridden(loop, "on_run_end", self._after_all_ranks_batches))

    def _after_all_ranks_batches(self, end_loop: Callable[[], Any]) -> Any:
        """A rank with fewer batches than another still holds rows that the other needs."""
        self._engine.forward.serve_the_others("its batches")
        return end_loop()

    def _evaluate(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        engine = self._engine if self._stage_3_overrides else None
        with engine.forward.uneven("a batch") if engine else nullcontext():
            return step(*args, **kwargs)

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._evaluate(super().validation_step, *args, **kwargs)

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._evaluate(super().test_step, *args, **kwargs)

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._evaluate(super().predict_step, *args, **kwargs)

    def _read(self, path: Any, weights_only: bool | None) -> Any:
        content = super()._read(path, weights_only)
        return self._averaging.without_trained_weights(content) if self._averaging else content

    def setup(self, trainer: Any) -> None:
        self._set_up_checkpoints(trainer)
        if self._is_one_process:  # as under Lightning's default strategy
            private.keep_users_sampler(trainer)
        if self._config.shards_weights and not self._is_one_process and self._spawns:
            raise ValueError(
                "Stage 3 cannot hand sharded weights back to the process that spawned or forked "
                "the ranks. Run a script with the default start_method, or use stage=2."
            )
        if self._stage_3_overrides and trainer.state.fn == "fit" and trainer.checkpoint_callbacks:
            _refuse_weights_among_hyperparameters(trainer.lightning_module)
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
        if self._config.shards_weights:
            return self._off_the_device(empty_init)
        return super().tensor_init_context(empty_init)

    def model_to_device(self) -> None:
        if self._config.shards_weights:  # which moves one block at a time
            return
        assert self.model is not None
        if meta_init.has_parameters(self.model):
            raise ValueError(meta_init.NEEDS_STAGE_3)
        super().model_to_device()

    def configure_ddp(self) -> None:
        super().configure_ddp()
        self._load_deferred_weights()
        if self._averaging and (module := self.lightning_module):
            self._averaging.shard(module)
            self._averaging.finish_loading(module, functools.partial(self._load_into, module))

    def _load_into(self, module: Any, weights: Any) -> None:
        models, strict = [(module, weights)], module.strict_loading
        restoring.restore(self._loading_from, self._group, models=models, strict=strict)

    @property
    def optimizers(self) -> list[Optimizer]:
        return super().optimizers

    @optimizers.setter
    def optimizers(self, optimizers: list[Optimizer]) -> None:
        """Lightning assigns those of `configure_optimizers`, and a callback may assign others."""
        engine = self._engine if optimizers else None
        given = real_optimizers(optimizers) if engine and engine.wrapper is self.model else []
        if engine and (new := [each for each in given if not engine.is_attached(each)]):
            self._attach(engine, new)
        # After that, since Lightning's wrappers must subclass the new classes.
        super(TrainerStrategy, type(self)).optimizers.fset(self, optimizers)  # type: ignore[attr-defined]

    @contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        with self._engine.accumulating():
            yield

    def _config_for_job(self) -> Config:
        config, bound = super()._config_for_job(), self._trainer.gradient_clip_val
        if not (config.step_in_backward and bound and bound > 0):
            return config
        if self._trainer.gradient_clip_algorithm != "value":
            raise ValueError(in_backward.NO_CLIPPING_BY_NORM)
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
            if self._stage_3_overrides:
                self._stage_3_overrides.close()
                self._stage_3_overrides = self._averaging = None
            if self.model is not None:
                release(self.model)
            if isinstance(self.model, LocalModel):
                self.model = self.lightning_module
            module = self.lightning_module
            # A sharded model trains only where its rows are, so they stay there.
            # Moving a meta model would fail, and hide the error that ended the run.
            stays = module is not None and (self._engine or meta_init.has_parameters(module))
            with overridden(module, "cpu", lambda _: module) if stays else nullcontext():
                super().teardown()
