"""Gives each rank its own loader's state back, where Fabric would give it rank 0's."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

from shardq8._text import printable
from shardq8.comm.group import Group

KEY = "shardq8_loader_states"


def _is_stateful_loader(live: object) -> bool:
    is_loader = isinstance(live, Iterable) and not isinstance(live, nn.Module)
    return is_loader and hasattr(live, "load_state_dict")


def with_everyones(content: dict[str, Any], state: Mapping[str, Any], group: Group) -> Any:
    """A collective. Adds to rank 0's `content` what each rank has saved of its loaders."""
    own = {key: content[key] for key in content if _is_stateful_loader(state[key])}
    everyones = group.collect(own)
    return content | {KEY: everyones} if any(everyones[1:]) else content


def with_own(content: Mapping[str, Any], state: Mapping[str, Any], group: Group) -> dict[str, Any]:
    """Returns `content` with this rank's states in the place of rank 0's."""
    content = dict(content)
    everyones = content.pop(KEY, ())
    if len(everyones) == group.size:
        return content | everyones[group.rank]
    if everyones and group.rank == 0 and (names := [key for key in everyones[0] if key in state]):
        warnings.warn(
            f"This checkpoint is from {len(everyones)} ranks and the run has {group.size}, so "
            f"every rank gets rank 0's state of {printable(names)}. Samples may be repeated or "
            "left out.",
            stacklevel=1,
        )
    return content
