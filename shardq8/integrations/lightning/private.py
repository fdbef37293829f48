"""Every use of an underscored Lightning API, so that a new release is checked in one place."""

import contextlib
import functools
import signal
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn
from weakref import proxy

from torch import nn

from shardq8.integrations.lightning.overrides import followed_by, overridden

if TYPE_CHECKING:
    from lightning.pytorch.callbacks import ModelCheckpoint as _Checkpoint
    from lightning.pytorch.strategies import DDPStrategy as _Strategy
else:
    _Checkpoint = _Strategy = object

CALLERS_OF_GRADIENT_HOOKS = ("post_backward", "_after_closure")
"""The precision plugin's methods that run `on_after_backward` and `on_before_optimizer_step`."""


def is_mock(optimizer: object) -> bool:
    """What Lightning steps when `configure_optimizers` returns nothing."""
    return type(optimizer).__name__ == "_MockOptimizer"


def raised_while_dumping(error: BaseException) -> bool:
    """Whether the other ranks are on their way to the strategy's `save_checkpoint`."""
    frames = traceback.walk_tb(error.__traceback__)
    return {"save_checkpoint", "dump_checkpoint"} <= {frame.f_code.co_name for frame, _ in frames}


def keep_users_sampler(trainer: Any) -> None:
    trainer._accelerator_connector.use_distributed_sampler = False


def revise_checkpoint_path(trainer: Any, revise: Callable[[Any], Any]) -> None:
    """Lightning picks the path before the ranks are connected, and offers no hook after that."""
    connector = trainer._checkpoint_connector
    connector.resume_start = functools.partial(_resume_start, connector, revise)


def _resume_start(connector: Any, revise: Any, path: Any = None, **options: Any) -> None:
    type(connector).resume_start(connector, revise(path), **options)


class StrategyInternals(_Strategy):
    def _wrap(self, module: nn.Module) -> Any:
        raise NotImplementedError

    @property
    def _ddp_options(self) -> dict[str, Any]:
        return self._ddp_kwargs

    @property
    def _precision_in_use(self) -> Any:
        return getattr(self, "precision_plugin", None) or self.precision  # type: ignore[attr-defined]

    @property
    def _has_comm_hook(self) -> bool:
        hooks = ("_ddp_comm_hook", "_ddp_comm_wrapper", "_ddp_comm_state")
        return any(getattr(self, hook, None) is not None for hook in hooks)

    @property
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

    def _last_in(self, folder: Any) -> set[str] | None:
        raise NotImplementedError

    def _find_last_checkpoints(self, trainer: Any) -> set[str]:
        found = self._last_in(self._ModelCheckpoint__resolve_ckpt_dir(trainer))  # type: ignore[attr-defined]
        return super()._find_last_checkpoints(trainer) if found is None else found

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


def around_the_loop(
    trainer: Any, wrapper: Callable[[Callable[[], Any]], Any]
) -> contextlib.AbstractContextManager[None]:
    """The loop runs once the checkpoint is restored and the signal handlers are in place."""
    return overridden(trainer, "_run_stage", wrapper)


class Signals:
    """Lightning's signal connector, with noticing a signal and answering it taken apart."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._connector = trainer, trainer._signal_connector

    @contextlib.contextmanager
    def handled_by(
        self, requeue: Callable[[], None], sigterm: Callable[[], None]
    ) -> Iterator[None]:
        """Lightning still decides which signals to catch, and calls the user's own handlers."""
        with (
            overridden(self._connector, "_slurm_sigusr_handler_fn", lambda *_: requeue()),
            overridden(self._connector, "_sigterm_notifier_fn", lambda *_: sigterm()),
        ):
            yield

    def save_and_requeue(self) -> None:
        signum = self._trainer.strategy.cluster_environment.requeue_signal
        type(self._connector)._slurm_sigusr_handler_fn(self._connector, signum, None)

    def mark_sigterm(self) -> None:
        self._connector.received_sigterm = True

    def pass_sigterm_to_children(self) -> None:
        if launcher := self._trainer.strategy.launcher:
            launcher.kill(signal.SIGTERM)

    def leave_on_sigterm(self) -> NoReturn:
        trainer = self._trainer
        self.mark_sigterm()
        for callback in trainer.checkpoint_callbacks:
            if getattr(callback, "save_on_exception", False):
                callback._last_global_step_saved = -1  # one saved at this step has no bookmark
        loops = sys.modules[type(trainer.fit_loop).__module__]  # under either of Lightning's names
        error = loops.SIGTERMException()
        if trainer.strategy.launcher and trainer.strategy._start_method != "popen":
            # A spawned worker gets no `on_exception`, and after exit code 0 its parent would hang.
            loops.call._interrupt(trainer, error)
            error.code = 128 + signal.SIGTERM
        raise error


class FitLoops:
    """The loop over epochs, the loop over batches inside it, and their data loaders."""

    def __init__(self, trainer: Any) -> None:
        self._epochs, self._batches = trainer.fit_loop, trainer.fit_loop.epoch_loop

    @contextlib.contextmanager
    def calling(
        self,
        after_batch: Callable[[], None],
        after_epoch: Callable[[], None],
        at_end: Callable[[], None],
    ) -> Iterator[None]:
        """Unlike in any public hook, validation, schedulers and counters are all done by then."""

        def end(on_run_end: Callable[[], None]) -> None:
            at_end()  # before `on_train_end`, where averaged weights replace the trained ones
            on_run_end()

        with (
            followed_by(self._batches, "on_advance_end", after_batch),
            followed_by(self._epochs, "on_advance_end", after_epoch),
            overridden(self._epochs, "on_run_end", end),
            # Lightning's own check for SIGTERM, which waits for the device at every batch.
            overridden(self._batches, "_broadcast_sigterm_tensor", lambda _: None),
        ):
            yield

    @property
    def epoch_is_over(self) -> bool:
        stops_early = self._epochs.trainer.should_stop and self._epochs._can_stop_early
        return self._batches._is_training_done or stops_early

    @contextlib.contextmanager
    def resuming_seamlessly(self, mid_epoch: bool, restore: Callable[[], bool]) -> Iterator[None]:
        """Calls `restore` at the point where the run had stopped.

        It returns whether the data goes on from there. The loops then forget that they resume, or
        they would skip or repeat a plateau scheduler's step, and could count an empty epoch.
        """
        due = True

        def forget_restart() -> None:
            self._epochs._restarting = self._batches.restarting = False

        def between_epochs() -> None:
            self._epochs.on_iteration_done()
            self._batches.on_iteration_done()
            forget_restart()
            restore()

        def within_epoch(reset: Callable[[], None]) -> None:
            nonlocal due
            if not due:
                reset()
                return
            due = False
            with warnings.catch_warnings():
                if restore():
                    warnings.filterwarnings("ignore", ".*your dataloader is not resumable")
                reset()
            forget_restart()

        with (
            overridden(self._batches, "reset", within_epoch)
            if mid_epoch
            else followed_by(self._epochs, "on_run_start", between_epochs)
        ):
            yield

    @property
    def loaded_in_epoch(self) -> float:
        return self._epochs._last_train_dl_reload_epoch

    @loaded_in_epoch.setter
    def loaded_in_epoch(self, epoch: float) -> None:
        self._epochs._last_train_dl_reload_epoch = epoch

    def loader_states(self) -> list[dict[str, Any]]:
        return self._epochs._combined_loader._state_dicts()

    def drop_saved_loader_states(self) -> None:
        self._epochs._combined_loader_states_to_load = []

    def batches_taken_from_stateless_loaders(self) -> list[tuple[Any, int]]:
        """Since each loader last started over."""
        combined, taken = self._epochs._combined_loader, self._batches.batch_progress.current.ready
        lightning = sys.modules[type(combined).__module__]
        cycles = combined._mode == "max_size_cycle"
        return [
            (loader, (taken - 1) % (lightning.sized_len(loader) or taken) + 1 if cycles else taken)
            for loader in combined.flattened
            if not isinstance(loader, lightning._Stateful)
        ]

    def restart_loaders(self, states: list[dict[str, Any]]) -> None:
        self._epochs._data_fetcher.teardown()
        self._epochs._combined_loader._load_state_dicts(states)
        iter(self._epochs._data_fetcher)
