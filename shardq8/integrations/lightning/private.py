"""Every use of an underscored Lightning API, so that a new release is checked in one place."""

import contextlib
import traceback
from typing import TYPE_CHECKING, Any
from weakref import proxy

from torch import nn

if TYPE_CHECKING:
    from lightning.pytorch.callbacks import ModelCheckpoint as _Checkpoint
    from lightning.pytorch.strategies import DDPStrategy as _Strategy
else:
    _Checkpoint = _Strategy = object


def is_mock(optimizer: object) -> bool:
    """What Lightning steps when `configure_optimizers` returns nothing."""
    return type(optimizer).__name__ == "_MockOptimizer"


def raised_while_dumping(error: BaseException) -> bool:
    """Whether the other ranks are on their way to the strategy's `save_checkpoint`."""
    frames = traceback.walk_tb(error.__traceback__)
    return {"save_checkpoint", "dump_checkpoint"} <= {frame.f_code.co_name for frame, _ in frames}


def keep_users_sampler(trainer: Any) -> None:
    trainer._accelerator_connector.use_distributed_sampler = False


class StrategyInternals(_Strategy):
    def _wrap(self, module: nn.Module) -> Any:
        raise NotImplementedError

    @property
    def _ddp_options(self) -> dict[str, Any]:
        return self._ddp_kwargs

    @property
    def _has_comm_hook(self) -> bool:
        hooks = ("_ddp_comm_hook", "_ddp_comm_wrapper", "_ddp_comm_state")
        return any(getattr(self, hook, None) is not None for hook in hooks)

    @property
    def _averages_models(self) -> bool:
        return getattr(self, "_model_averaging_period", None) is not None

    @property
    def _is_one_process(self) -> bool:
        return self.num_processes * self.num_nodes == 1 and self.world_size == 1

    def _setup_model(self, model: nn.Module) -> Any:
        return self._wrap(model)

    def _register_ddp_hooks(self) -> None:
        if self._has_comm_hook and not self._is_one_process:
            super()._register_ddp_hooks()

    def _configure_launcher(self) -> None:
        if self.num_processes * self.num_nodes > 1:
            super()._configure_launcher()

    def _setup_distributed(self) -> None:  # Fabric's name
        if not self._is_one_process:
            super()._setup_distributed()  # type: ignore[misc]


class FabricSyncControl:
    def no_backward_sync(self, module: Any, enabled: bool) -> Any:
        return module.no_sync() if enabled else contextlib.nullcontext()

    def install(self, strategy: Any) -> None:
        strategy._backward_sync_control = self


def fabric_state_as_dicts(strategy: Any, state: dict[str, Any], filters: Any) -> dict[str, Any]:
    return strategy._convert_stateful_objects_in_state(state, filter=filters or {})


class CheckpointInternals(_Checkpoint):
    """Routes ModelCheckpoint's steps to methods of ours."""

    def _save(self, trainer: Any, path: str) -> None:
        raise NotImplementedError

    def _link(self, trainer: Any, path: str, link_path: str) -> None:
        raise NotImplementedError

    def _announce(self, trainer: Any) -> None:
        raise NotImplementedError

    def _tell_loggers(self, trainer: Any) -> None:
        for logger in trainer.loggers if trainer.is_global_zero else ():
            logger.after_save_checkpoint(proxy(self))

    def _save_checkpoint(self, trainer: Any, filepath: str) -> None:
        self._save(trainer, filepath)
        self._last_global_step_saved = trainer.global_step
        self._last_checkpoint_saved = filepath
        self._announce(trainer)

    def _link_checkpoint(self, trainer: Any, filepath: str, linkpath: str) -> None:  # type: ignore[override]
        self._link(trainer, filepath, linkpath)

    def _remove_checkpoint(self, trainer: Any, filepath: str) -> None:
        # `last.ckpt` may still point at it.
        self._doomed = [*getattr(self, "_doomed", []), filepath]
        if self.save_last != "link":
            self._remove_doomed(trainer)

    def _save_last_checkpoint(self, trainer: Any, monitor_candidates: Any) -> None:
        super()._save_last_checkpoint(trainer, monitor_candidates)
        self._remove_doomed(trainer)

    def _remove_doomed(self, trainer: Any) -> None:
        for path in vars(self).pop("_doomed", []):
            super()._remove_checkpoint(trainer, path)
