"""One call of `trainer.save_checkpoint`: how it is to save, and that all ranks take part in it."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

from shardq8.checkpoint.save import EVERY_RANK_SAVES
from shardq8.comm.group import Group
from shardq8.errors import LoneCallError

_CALL = "trainer.save_checkpoint"


class Request(NamedTuple):
    """Says how a callback wants to save, for which `trainer.save_checkpoint` has no argument."""

    layout: str | None = None
    """None leaves the choice to the strategy."""
    background: bool = False


_current: ContextVar[Request | None] = ContextVar("shardq8_save_request", default=None)


def current() -> Request:
    return _current.get() or Request()


@contextlib.contextmanager
def saving_as(layout: str | None, background: bool) -> Iterator[None]:
    token = _current.set(Request(layout, background))
    try:
        yield
    finally:
        _current.reset(token)


def has_own_io(strategy: Any) -> bool:
    """Whether the user has set a CheckpointIO plugin."""
    return type(strategy.checkpoint_io).__name__ != "TorchCheckpointIO"


def check_io(strategy: Any, layout: str) -> None:
    if has_own_io(strategy) and layout != "single":
        raise ValueError(
            f"The plugin {type(strategy.checkpoint_io).__name__} writes one file, so it needs the "
            "single layout. For background saves, use QuantizedCheckpoint(background=True)."
        )


class JointSave:
    """Sees that a save runs on all ranks or on none, and that no rank waits in vain."""

    _is_collecting = False
    """Whether the Trainer is running the hooks, and has not yet come to the strategy."""

    def around(self, save: Callable[[], None], group: Group, is_interrupted: bool) -> None:
        """The ranks meet first, since the hooks of a save may run collectives."""
        _require_all(group, sys.exception() if is_interrupted else None)
        self._is_collecting = True
        try:
            save()
        except Exception as error:
            if self._is_collecting:
                with contextlib.suppress(LoneCallError):
                    group.meet(_CALL)
                    group.report(error)
            raise
        finally:
            self._is_collecting = False

    def reach_the_strategy(self, group: Group) -> contextlib.AbstractContextManager[Any]:
        """Returns `group.together()`, at whose end a rank whose hook raised reports it."""
        self._is_collecting = False
        group.meet(_CALL, way_out=EVERY_RANK_SAVES)
        return group.together()


def _require_all(group: Group, error: BaseException | None) -> None:
    """Raises unless all ranks save, and either all or none do so because of an `error`."""
    try:
        have_raised = group.meet(_CALL, "" if error is None else "raised", EVERY_RANK_SAVES)
    except LoneCallError:
        if error is None:
            raise
    else:
        if all(have_raised) or not any(have_raised):
            return
        if error is None:
            with group.together():  # raises the error that another rank reports
                return
        group.report(error)
    error.add_note(
        "No checkpoint was saved on this exception: not every rank raised one at this point, and "
        "this rank holds only its own part of the state."
    )
    raise error  # the only way past the barriers that follow in Lightning
