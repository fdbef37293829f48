"""Keeps Ctrl-C out of work that must not stop half way."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def deferred() -> Iterator[None]:
    """A first SIGINT takes effect after the block. A second one does at once."""
    handler: Any = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield  # no Python code will run here on a signal
        return
    pending: list[tuple[Any, ...]] = []

    def defer(*arguments: Any) -> None:
        if pending:
            handler(*pending.pop())
        else:
            pending.append(arguments)

    signal.signal(signal.SIGINT, defer)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if pending:
            handler(*pending.pop())
