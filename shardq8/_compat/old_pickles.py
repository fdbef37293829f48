"""Opens the pickles of earlier releases. These two tables say how they differ from new ones."""

import functools
import pkgutil
import sys
import types
from typing import Any

_MOVED: dict[str, dict[str, str | None]] = {
    "shardq8.optim.controls": {"SkipCount": None},
    "shardq8.optim.partitions": {"PartitionGuard": None},
    "shardq8.step": {},
    "shardq8.step.controls": {"SkipCount": None},
    "shardq8.placement": {},
    "shardq8.placement.deepspeed_flat": {"SwapDetector": None},
    "shardq8.optim.saved": {"CheckpointError": "shardq8:CheckpointError"},
    "shardq8.checkpoint.api": {"load": "shardq8:load", "save": "shardq8:save"},
    "shardq8.distributed": {},
    "shardq8.distributed.api": {"shard": "shardq8:shard"},
    "shardq8.distributed.settings": {"Settings": None},
    "shardq8.distributed.wrappers": {
        "LocalModel": "shardq8.parallel.wrappers:LocalModel",
        "Stage1Model": "shardq8.parallel.zero1.ddp:Stage1Model",
    },
}
"""Modules that are gone, and where their names are now. With None, the attributes are enough."""

_ADDED: dict[str, dict[str, Any]] = {
    "defaults": {"offload": False},
    "LocalModel": {"_inputs_to": None},
    "Stage1Model": {"_default_hook": None, "_order": None},
}
"""What an optimizer's defaults and the models' attributes have gained."""


class _Attributes:
    """Takes the place of a class that is gone."""


def _moved(homes: dict[str, str | None], name: str) -> Any:
    if name not in homes:
        raise AttributeError(name)
    return pkgutil.resolve_name(home) if (home := homes[name]) else _Attributes


def register_moved_names() -> None:
    for path, homes in _MOVED.items():
        sys.modules[path] = module = types.ModuleType(path)
        vars(module).update(__getattr__=functools.partial(_moved, homes), __path__=[])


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


def take_strategy_options(state: dict[str, Any]) -> dict[str, Any]:
    """Removes the options from an old strategy's attributes, and returns them as keywords."""
    named = {name: state.pop(name) for name in ("stage", "codec", "fp32_state")}
    settings = vars(state.pop("_settings", _Attributes()))
    return settings | state.pop("_options", {}) | named
