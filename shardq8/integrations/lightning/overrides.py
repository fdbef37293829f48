"""Replaces a method of one object for a while, where Lightning offers no hook."""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any


class _Override:
    def __init__(self, original: Callable[..., Any], wrapper: Callable[..., Any]) -> None:
        self._original, self._wrapper = original, wrapper

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._wrapper(self._original, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy, such as a data loader's worker may be sent, gets the original method."""
        return functools.partial, (self._original,)


@contextmanager
def overridden(owner: object, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """`wrapper` is called with the original method, and then the call's arguments."""
    earlier = vars(owner).get(name)
    setattr(owner, name, _Override(getattr(owner, name), wrapper))
    try:
        yield
    finally:
        if earlier is None:
            delattr(owner, name)
        else:
            setattr(owner, name, earlier)


def followed_by(
    owner: object, name: str, after: Callable[[], None]
) -> AbstractContextManager[None]:
    def wrapper(original: Callable[..., None], *args: Any) -> None:
        original(*args)
        after()

    return overridden(owner, name, wrapper)
