"""Replaces methods of single objects, where Lightning offers no hook."""

import functools
import inspect
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Self

from shardq8._compat.lightning.features import LIGHTNING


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


class LeftOutOfCopies:
    """Is pickled as None, since a data loader's worker may be sent a copy of the Trainer."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


class Overrides(LeftOutOfCopies, ExitStack):
    """Puts the original methods back when it is closed."""

    def add(self, owner: object, **wrappers: Callable[..., Any]) -> Self:
        """Each wrapper is called with the method that it names, and then the call's arguments."""
        LIGHTNING.require(owner, *wrappers, feature=f"a hook on {type(owner).__name__}")
        for name, wrapper in wrappers.items():
            if name in vars(owner):
                self.callback(setattr, owner, name, vars(owner)[name])
            else:
                self.callback(delattr, owner, name)
            setattr(owner, name, _Override(owner, name, wrapper))
        return self


def override_for_good(owner: object, name: str, wrapper: Callable[..., Any]) -> None:
    """Wraps the method of the owner's class, so a later call replaces this wrapper."""
    original = functools.partial(_call_the_classes, owner, name)
    setattr(owner, name, functools.partial(wrapper, original))
