"""Sees that `trainer.save_checkpoint` runs on all ranks or on none, and that none waits in vain."""

import contextlib
import sys
from collections.abc import Callable
from typing import Any

from shardq8.checkpoint.save import EVERY_RANK_SAVES
from shardq8.comm.group import Group
from shardq8.errors import LoneCallError

_CALL = "trainer.save_checkpoint"


class JointSave:
    def __init__(self) -> None:
        self._is_collecting = False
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
    """`error` is the exception on which this rank saves, if it does."""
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
