"""Lightning's ModelCheckpoint, and the Trainer's choice of a checkpoint to resume from."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any
from weakref import proxy

from shardq8.integrations.lightning import private_names, resuming
from shardq8.integrations.lightning.overrides import overridden
from shardq8.integrations.lightning.private import StrategyInternals
from shardq8.integrations.lightning.private_names import LIGHTNING

if TYPE_CHECKING:
    from lightning.pytorch.callbacks import ModelCheckpoint as _Checkpoint
else:
    _Checkpoint = object

_LAST_AT_A_URL = 'ckpt_path="last" at a URL'


def revise_checkpoint_path(trainer: Any, revise: Callable[[Any], Any]) -> None:
    """Lightning picks the path before the ranks are connected, and offers no hook after that."""
    connector = trainer._checkpoint_connector
    connector.resume_start = functools.partial(_resume_start, connector, revise)


def _resume_start(connector: Any, revise: Any, path: Any = None, **options: Any) -> None:
    type(connector).resume_start(connector, revise(path), **options)


def wrap_saves(trainer: Any, around: Callable[[Callable[[], None]], None]) -> None:
    """For good, since `trainer.save_checkpoint` is also called after `fit`."""
    trainer.save_checkpoint = functools.partial(_save_checkpoint, trainer, around)


def _save_checkpoint(trainer: Any, around: Any, *args: Any, **kwargs: Any) -> None:
    around(functools.partial(type(trainer).save_checkpoint, trainer, *args, **kwargs))


def find_last_at_urls(model_checkpoint: Any) -> None:
    """Mends `ckpt_path="last"` in this class, for Trainers that use our strategy.

    The Trainer searches before it calls the strategy for the first time, so no later hook can.
    """
    original = getattr(model_checkpoint, "_find_last_checkpoints", None)
    if original is None:  # `mend_callbacks` says so, where it matters
        return

    @functools.wraps(original)
    def find(callback: Any, trainer: Any) -> set[str]:
        if isinstance(trainer.strategy, StrategyInternals):
            return _last_checkpoints(callback, trainer, functools.partial(original, callback))
        return original(callback, trainer)

    model_checkpoint._find_last_checkpoints = find


@LIGHTNING.needed_for(_LAST_AT_A_URL)
def _last_checkpoints(callback: Any, trainer: Any, find_local: Callable[..., set[str]]) -> set[str]:
    folder = callback._ModelCheckpoint__resolve_ckpt_dir(trainer)
    found = resuming.last_checkpoints_at_url(
        folder, callback.CHECKPOINT_NAME_LAST, callback.FILE_EXTENSION
    )
    return find_local(trainer) if found is None else found


def _model_checkpoints(trainer: Any) -> list[Any]:
    return [each for each in trainer.checkpoint_callbacks if hasattr(each, "save_on_exception")]


@LIGHTNING.needed_for("saving on SIGTERM")
def save_before_leaving(trainer: Any) -> None:
    """Saves `last.ckpt`, unless a callback will save on the exception that follows."""
    callbacks = _model_checkpoints(trainer)
    for callback in callbacks:
        callback._last_global_step_saved = -1  # validation may have run since a save at this step
    whole = [each for each in callbacks if not each.save_weights_only]
    willing = [each for each in whole if each.save_last is not False]
    if trainer.fast_dev_run or not willing or any(each.save_on_exception for each in whole):
        return
    saver = max(willing, key=lambda each: bool(each.save_last))
    setting, saver.save_last = saver.save_last, True
    try:
        saver._save_last_checkpoint(trainer, saver._monitor_candidates(trainer))
    finally:
        saver.save_last = setting


def mend_callbacks(trainer: Any, resumes_exactly: bool) -> ExitStack:
    """Changes the order of some of their steps, until the result is closed."""
    stack = _Mended()
    classes = type(trainer.lightning_module).__mro__
    if resumes_exactly and sum("on_train_batch_end" in vars(cls) for cls in classes) > 1:
        stack.enter_context(_saving_after_the_modules_hook(trainer))
    for callback in _model_checkpoints(trainer):
        if "://" in str(callback.dirpath):
            lightnings = private_names.module_of(trainer, "callbacks").ModelCheckpoint
            LIGHTNING.require(lightnings, "_find_last_checkpoints", feature=_LAST_AT_A_URL)
        if callback.save_last == "link" and not isinstance(callback, CheckpointInternals):
            stack.enter_context(_linking_before_removing(callback))
    return stack


class _Mended(ExitStack):
    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a data loader's worker may be sent a copy of the Trainer


@contextmanager
def _saving_after_the_modules_hook(trainer: Any) -> Iterator[None]:
    """Lightning calls the module's `on_train_batch_end` last, so a checkpoint would lack its work.

    A resume cannot make up for that, since the hook needs the batch and its outputs.
    """
    waiting: list[Callable[[], None]] = []

    def later(hook: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        waiting.append(functools.partial(hook, *args, **kwargs))

    def run_waiting(on_batch_end: Callable[[], None]) -> None:
        while waiting:
            waiting.pop(0)()
        on_batch_end()

    with ExitStack() as stack:
        for callback in _model_checkpoints(trainer):
            stack.enter_context(overridden(callback, "on_train_batch_end", later))
        stack.enter_context(overridden(trainer._logger_connector, "on_batch_end", run_waiting))
        yield


@contextmanager
def _linking_before_removing(callback: Any) -> Iterator[None]:
    """Lightning removes the file that `last.ckpt` points at, then the link, and only then links."""
    doomed: list[Callable[[], None]] = []

    def remove_later(remove: Callable[..., None], *args: Any) -> None:
        doomed.append(functools.partial(remove, *args))

    def save_last(save: Callable[..., None], *args: Any) -> None:
        save(*args)
        while doomed:
            doomed.pop()()

    with (
        overridden(callback, "_link_checkpoint", lambda _, *args: resuming.link(*args)),
        overridden(callback, "_remove_checkpoint", remove_later),
        overridden(callback, "_save_last_checkpoint", save_last),
    ):
        yield


class CheckpointInternals(_Checkpoint):
    """Routes ModelCheckpoint's steps to methods of ours."""

    def _save(self, trainer: Any, path: str) -> None:
        raise NotImplementedError

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        steps = ("save", "link", "remove", "save_last")
        names = [f"_{step}_checkpoint" for step in steps]
        LIGHTNING.require(super(), *names, "_find_last_checkpoints", feature="QuantizedCheckpoint")
        LIGHTNING.require(
            self, "_last_global_step_saved", "_last_checkpoint_saved", feature="QuantizedCheckpoint"
        )
        super().setup(trainer, pl_module, stage)

    def _announce(self, trainer: Any) -> None:
        raise NotImplementedError

    def _find_last_checkpoints(self, trainer: Any) -> set[str]:
        return _last_checkpoints(self, trainer, super()._find_last_checkpoints)

    def _tell_loggers(self, trainer: Any) -> None:
        for logger in trainer.loggers if trainer.is_global_zero else ():
            logger.after_save_checkpoint(proxy(self))

    def _save_checkpoint(self, trainer: Any, filepath: str) -> None:
        self._save(trainer, filepath)
        self._last_global_step_saved = trainer.global_step
        self._last_checkpoint_saved = filepath
        self._announce(trainer)

    def _link_checkpoint(self, trainer: Any, filepath: str, linkpath: str) -> None:  # type: ignore[override]
        resuming.link(trainer, filepath, linkpath)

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
