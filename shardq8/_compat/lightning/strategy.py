"""The private names of Lightning's strategies, optimizers and averaging callbacks."""

import contextlib
from typing import TYPE_CHECKING, Any

from torch import nn

from shardq8._compat.lightning.features import LIGHTNING, module_of

if TYPE_CHECKING:
    from lightning.pytorch.strategies import DDPStrategy as _Strategy
else:
    _Strategy = object

_COMM_HOOK_OPTIONS = ("_ddp_comm_hook", "_ddp_comm_wrapper", "_ddp_comm_state")


def is_mock(optimizer: object) -> bool:
    """Recognises what Lightning steps when `configure_optimizers` returns nothing."""
    return type(optimizer).__name__ == "_MockOptimizer"


@LIGHTNING.needed_for("training on one device")
def keep_users_sampler(trainer: Any) -> None:
    connector = trainer._accelerator_connector
    LIGHTNING.require(connector, "use_distributed_sampler", feature="training on one device")
    connector.use_distributed_sampler = False


class StrategyInternals(_Strategy):
    def _wrap(self, module: nn.Module) -> Any:
        raise NotImplementedError

    def setup_environment(self) -> None:
        overridden = ["_configure_launcher", "_setup_distributed"]
        if hasattr(self, "precision_plugin"):  # the Trainer's strategy, and not Fabric's
            overridden[1:] = "_setup_model", "_register_ddp_hooks"
            LIGHTNING.require(self, *_COMM_HOOK_OPTIONS, feature="ShardQ8Strategy")
        LIGHTNING.require(super(), *overridden, feature="ShardQ8Strategy")
        super().setup_environment()

    @property
    @LIGHTNING.needed_for("ShardQ8Strategy")
    def _ddp_options(self) -> dict[str, Any]:
        return self._ddp_kwargs

    @property
    def _precision_in_use(self) -> Any:
        return getattr(self, "precision_plugin", None) or self.precision  # type: ignore[attr-defined]

    @property
    def _has_comm_hook(self) -> bool:
        return any(getattr(self, hook, None) is not None for hook in _COMM_HOOK_OPTIONS)

    @property
    @LIGHTNING.needed_for("stage 3")
    def _spawns(self) -> bool:
        return self._start_method != "popen"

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
        LIGHTNING.require(strategy, "_backward_sync_control", feature="ShardQ8Strategy")
        strategy._backward_sync_control = self


@LIGHTNING.needed_for("fabric.save")
def fabric_state_as_dicts(strategy: Any, state: dict[str, Any], filters: Any) -> dict[str, Any]:
    return strategy._convert_stateful_objects_in_state(state, filter=filters or {})


def averagers(trainer: Any, class_name: str) -> list[Any]:
    """Returns the Trainer's callbacks of one of Lightning's classes."""
    cls = getattr(module_of(trainer, "callbacks"), class_name)
    return [callback for callback in trainer.callbacks if isinstance(callback, cls)]


@LIGHTNING.needed_for("weight averaging at stage 3")
def average_in(callback: Any) -> nn.Module | None:
    """Returns the callback's copy of the model, which it makes only for `fit`."""
    return callback._average_model


@LIGHTNING.needed_for("weight averaging at stage 3")
def swap_device_of_average(callback: Any, device: Any) -> Any:
    """Sets the `device` that a WeightAveraging was made with, and returns the one that it had."""
    before, callback._device = callback._device, device
    return before
