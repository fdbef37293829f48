"""Gives an object that the user has constructed the methods of a subclass of ours."""

import functools


def insert(target: object, ours: type) -> None:
    """`ours` comes just before its own base, so a user's overrides run and `super()` finds it."""
    if not isinstance(target, ours):
        theirs: type = type(target)
        target.__class__ = _combined(theirs, ours)


@functools.cache
def _combined(theirs: type, ours: type) -> type:
    bases = (ours,) if issubclass(ours, theirs) else (theirs, ours)
    # Model cards and loggers record the class's name.
    return type(theirs.__name__, bases, {"__module__": theirs.__module__})
