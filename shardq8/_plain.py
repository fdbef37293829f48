"""Turns numpy's numbers and the containers of config libraries into Python's own.

Checks then need to know only those, and checkpoints open with `weights_only=True`.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy


def plain(value: Any) -> Any:
    if isinstance(value, numpy.generic | numpy.ndarray):
        return value.tolist()
    if isinstance(value, Mapping) and not isinstance(value, dict):
        return {key: plain(each) for key, each in value.items()}
    if type(value) is tuple:
        return tuple(map(plain, value))
    if isinstance(value, Sequence) and not isinstance(value, str | bytes | tuple):
        return list(map(plain, value))
    return value


def plain_settings(group: Mapping[str, Any], known: Collection[str]) -> dict[str, Any]:
    """An object that a user keeps in a param group, under a key of their own, stays as it is."""
    return {
        key: plain(value) if key in known or isinstance(value, numpy.generic) else value
        for key, value in group.items()
    }
