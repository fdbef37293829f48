"""How a callback wants a checkpoint saved. `trainer.save_checkpoint` has no argument for that."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple


class Request(NamedTuple):
    layout: str | None = None
    """None leaves it to the strategy."""
    background: bool = False


_current: ContextVar[Request | None] = ContextVar("shardq8_save_request", default=None)


def current() -> Request:
    return _current.get() or Request()


@contextmanager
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
