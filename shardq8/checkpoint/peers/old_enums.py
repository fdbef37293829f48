"""Early releases of Python 3.11, such as Debian 12's, pickle an enum as `getattr(cls, name)`."""

import enum
import pickle

GETATTR = "builtins.getattr"


def member(cls: object, name: str) -> enum.Enum:
    """Takes the place of `getattr` in an untrusted pickle, where the real one could reach code."""
    if isinstance(cls, enum.EnumType) and name in cls.__members__:
        return cls[name]
    raise pickle.UnpicklingError(f"GLOBAL {GETATTR} is only allowed for a member of an enum")
