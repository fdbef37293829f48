"""Keeps the error of a failed save or load from holding on to the checkpoint's tensors."""

import contextlib
import sys
import traceback
from collections.abc import Iterator


@contextlib.contextmanager
def dropping_locals() -> Iterator[None]:
    """Empties the frames of any error that leaves the block, and of those that led to it.

    A traceback keeps their variables alive while the caller tries another path, and until Python's
    collector runs if one of them refers to the error. Its text stays the same.
    """
    callers = sys.exception()
    try:
        yield
    except Exception as error:
        _clear(error, {id(callers)})
        raise


def _clear(error: BaseException | None, seen: set[int]) -> None:
    if error is not None and id(error) not in seen:
        seen.add(id(error))
        for innermost, _ in traceback.walk_tb(error.__traceback__):
            # An error that was put aside, as by a callback, also holds the frames that called it.
            for frame, _ in traceback.walk_stack(innermost):
                with contextlib.suppress(RuntimeError):  # it is still running
                    frame.clear()
        _clear(error.__cause__, seen)
        _clear(error.__context__, seen)
