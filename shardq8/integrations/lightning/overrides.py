"""Replaces a method of one object for a while, where Lightning offers no hook."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from shardq8.integrations.lightning.private_names import LIGHTNING


class _Override:
    def __init__(self, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
        self._original, self._wrapper = getattr(owner, name), wrapper
        # pickle finds a bound method by its function's name, which a decorator may have changed.
        self._copy = vars(owner).get(name) or functools.partial(_call_the_classes, owner, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._wrapper(self._original, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy, such as a data loader's worker may be sent, gets the original method."""
        return functools.partial, (self._copy,)


def _call_the_classes(owner: object, name: str, /, *args: Any, **kwargs: Any) -> Any:
    return inspect.getattr_static(type(owner), name).__get__(owner)(*args, **kwargs)


@contextmanager
def overridden(owner: object, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """`wrapper` is called with the original method, and then the call's arguments."""
    LIGHTNING.require(owner, name, feature=f"a hook on {type(owner).__name__}")
    earlier = vars(owner).get(name)
    setattr(owner, name, _Override(owner, name, wrapper))
    try:
        yield
    finally:
        if earlier is None:
            delattr(owner, name)
        else:
            setattr(owner, name, earlier)
