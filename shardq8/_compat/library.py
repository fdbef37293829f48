"""Turns the rename of another library's private name into an error that says what to do.

Such names are looked up when they are used, never at import, so a rename stops one feature only.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

_Function = TypeVar("_Function", bound=Callable[..., Any])


class UnsupportedVersionError(RuntimeError):
    """The installed version of a library lacks a private name that a feature needs."""


class Library:
    def __init__(self, *packages: str) -> None:
        """Takes several packages where any of them may be the one in use. It imports none."""
        self._packages = packages

    def needed_for(self, feature: str) -> Callable[[_Function], _Function]:
        """Decorates a function that reads private names. Errors of the code that it calls pass."""

        def decorate(function: _Function) -> _Function:
            @functools.wraps(function)
            def explaining(*args: Any, **kwargs: Any) -> Any:
                try:
                    return function(*args, **kwargs)
                except AttributeError as error:
                    if error.name not in function.__code__.co_names or error.name[0] != "_":
                        raise
                    raise self._lacks(error.name, feature) from error

            return cast(_Function, explaining)

        return decorate

    def require(self, owner: object, *names: str, feature: str) -> None:
        """Checks names that we assign or override, whose rename would raise nothing by itself."""
        for name in names:
            if not hasattr(owner, name):
                raise self._lacks(name, feature)

    def _lacks(self, name: str, feature: str) -> UnsupportedVersionError:
        loaded = [package for package in self._packages if package in sys.modules]
        versions = " or ".join(f"{each} {sys.modules[each].__version__}" for each in loaded)
        return UnsupportedVersionError(
            f"For {feature}, shardq8 needs the private name {name!r}, which {versions} does not "
            f"have. Upgrade shardq8, or install an earlier {' or '.join(loaded)}."
        )
