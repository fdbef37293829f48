"""Lightning's ModelCheckpoint, and the Trainer's choice of a checkpoint to resume from."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar
from weakref import proxy

from shardq8._compat.lightning.features import LIGHTNING, module_of
from shardq8._compat.lightning.overrides import Overrides, override_for_good
from shardq8._compat.lightning.strategy import StrategyInternals

if TYPE_CHECKING:
    from lightning.pytorch.callbacks import ModelCheckpoint as _Checkpoint
else:
    _Checkpoint = object

_LAST_AT_A_URL = 'ckpt_path="last" at a URL'

FindAtUrl = Callable[[Any, str, str], set[str] | None]
"""Lists the checkpoints with a stem and a suffix in a folder, or gives None for a local folder."""
Link = Callable[[Any, str, str], None]
"""Takes the Trainer, a checkpoint's path, and the path of the link that is to point at it."""


def revise_checkpoint_path(trainer: Any, wrapper: Callable[..., None]) -> None:
    """Lightning picks the path before the ranks are connected, and offers no hook after that."""
    override_for_good(trainer._checkpoint_connector, "resume_start", wrapper)


def find_last_at_urls(model_checkpoint: Any, at_url: FindAtUrl) -> None:
    """Mends `ckpt_path="last"` in this class, for Trainers that use our strategy.

    The Trainer searches before it calls the strategy for the first time, so no later hook can.
    """
    original = getattr(model_checkpoint, "_find_last_checkpoints", None)
    if original is None:  # `mend` says so, where it matters
        return

    @functools.wraps(original)
    def find(callback: Any, trainer: Any) -> set[str]:
        is_ours = isinstance(trainer.strategy, StrategyInternals)
        found = _last_at_url(callback, trainer, at_url) if is_ours else None
        return original(callback, trainer) if found is None else found

    model_checkpoint._find_last_checkpoints = find


@LIGHTNING.needed_for(_LAST_AT_A_URL)
def _last_at_url(callback: Any, trainer: Any, at_url: FindAtUrl) -> set[str] | None:
    folder = callback._ModelCheckpoint__resolve_ckpt_dir(trainer)
    return at_url(folder, callback.CHECKPOINT_NAME_LAST, callback.FILE_EXTENSION)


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


def mend(overrides: Overrides, trainer: Any, link: Link, resumes_exactly: bool) -> None:
    """Changes the order of some steps of the Trainer's ModelCheckpoints."""
    callbacks, classes = _model_checkpoints(trainer), type(trainer.lightning_module).__mro__
    if resumes_exactly and sum("on_train_batch_end" in vars(cls) for cls in classes) > 1:
        # Lightning calls the module's hook last, so a checkpoint would lack what that hook does.
        # A resume cannot make up for it, since the hook needs the batch and its outputs.
        saves = _Postponed()
        for callback in callbacks:
            overrides.add(callback, on_train_batch_end=saves.add)
        overrides.add(trainer._logger_connector, on_batch_end=saves.call_before)
    for callback in callbacks:
        if "://" in str(callback.dirpath):
            lightnings = module_of(trainer, "callbacks").ModelCheckpoint
            LIGHTNING.require(lightnings, "_find_last_checkpoints", feature=_LAST_AT_A_URL)
        if not isinstance(callback, CheckpointInternals):
            _link_before_removing(overrides, callback, link)


def _link_before_removing(overrides: Overrides, callback: Any, link: Link) -> None:
    """Lightning removes the file that `last.ckpt` points at, then the link, and only then links."""
    if callback.save_last == "link":
        removals = _Postponed()
        overrides.add(callback, _link_checkpoint=lambda _, *args: link(*args))
        overrides.add(callback, _remove_checkpoint=removals.add)
        overrides.add(callback, _save_last_checkpoint=removals.call_after)


class _Postponed:
    """Holds back the calls of some methods, and makes them before or after another method."""

    def __init__(self) -> None:
        self._calls: list[Callable[[], None]] = []

    def add(self, method: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        self._calls.append(functools.partial(method, *args, **kwargs))

    def call_before(self, method: Callable[[], None]) -> None:
        while self._calls:
            self._calls.pop(0)()
        method()

    def call_after(self, method: Callable[..., None], *args: Any) -> None:
        method(*args)
        self.call_before(lambda: None)


class CheckpointInternals(_Checkpoint):
    """Routes ModelCheckpoint's steps to the four methods that a subclass defines."""

    _save: Callable[..., None]
    _announce: Callable[..., None]
    _link: ClassVar[Link]
    _find_at_url: ClassVar[FindAtUrl]
    _overrides: Overrides | None = None

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        require = functools.partial(LIGHTNING.require, feature="QuantizedCheckpoint")
        require(super(), "_save_checkpoint", "_find_last_checkpoints")
        require(self, "_last_global_step_saved", "_last_checkpoint_saved")
        if self._overrides:
            self._overrides.close()
        self._overrides = Overrides()
        _link_before_removing(self._overrides, self, type(self)._link)
        super().setup(trainer, pl_module, stage)

    def _find_last_checkpoints(self, trainer: Any) -> set[str]:
        found = _last_at_url(self, trainer, type(self)._find_at_url)
        return super()._find_last_checkpoints(trainer) if found is None else found

    def _tell_loggers(self, trainer: Any) -> None:
        for logger in trainer.loggers if trainer.is_global_zero else ():
            logger.after_save_checkpoint(proxy(self))

    def _save_checkpoint(self, trainer: Any, filepath: str) -> None:
        self._save(trainer, filepath)
        self._last_global_step_saved = trainer.global_step
        self._last_checkpoint_saved = filepath
        self._announce(trainer)
