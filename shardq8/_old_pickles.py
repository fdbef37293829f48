"""Opens the pickles of earlier releases. These two tables say how they differ from new ones."""

import sys
import types
from typing import Any

_MOVED = {
    "shardq8.optim.controls": ["SkipCount"],
    "shardq8.optim.partitions": ["PartitionGuard"],
}
"""Modules that are gone, and their classes, of whose objects only the attributes are needed."""

_ADDED: dict[str, dict[str, Any]] = {
    "defaults": {"offload": False},
    "LocalModel": {"_inputs_to": None},
    "Stage1Model": {"_default_hook": None, "_order": None},
}
"""What an optimizer's defaults and the models' attributes have gained."""


class _Attributes:
    """Takes the place of a class that is gone."""


def register_moved_names() -> None:
    for path, names in _MOVED.items():
        sys.modules[path] = module = types.ModuleType(path)
        vars(module).update(dict.fromkeys(names, _Attributes))


def completed(kind: str, state: dict[str, Any]) -> dict[str, Any]:
    return _ADDED[kind] | state


def as_plain_data(state: dict[str, Any]) -> dict[str, Any]:
    """Returns an optimizer's pickled state with a number and a dict where it had objects."""
    state = dict(state)
    if not isinstance(skipped := state.get("_skipped", 0), int):
        state["_skipped"] = int(vars(skipped)["_count"])
    if not isinstance(partitions := state.get("_partitions", {}), dict):
        state["_partitions"] = vars(partitions)
    if "defaults" in state and "offload" not in state["defaults"]:
        state["defaults"] = completed("defaults", state["defaults"])
    return state
