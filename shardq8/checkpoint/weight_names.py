"""Finds a model's weights in a checkpoint that was saved under other wrappers."""

import collections
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from shardq8._compat import torch_private

# Where torch.compile, activation checkpointing, FSDP and Fabric hold what they wrap.
_WRAPPED = {"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module", "_forward_module"}
# DDP's is also a name that users give to their own submodules.
_MAYBE_WRAPPED = "module"

_Simplify = Callable[[list[str]], list[str]]
"""Takes the submodules' names on the way to a weight, and drops those of wrappers."""


def renamed(weights: Mapping[Any, Any], live: Mapping[str, Any]) -> Mapping[Any, Any]:
    """`weights` under the names of the `live` state dict, as far as wrappers explain the two.

    The names are simplified as little as gives the most matches, and never so that two become one.
    """
    if weights.keys() == live.keys() or not all(isinstance(name, str) for name in weights):
        return weights
    matches, best = len(weights.keys() & live.keys()), None
    for simplify_saved, simplify_live in zip(_ways(weights), _ways(live), strict=True):
        saved, ours = _by_simple_name(weights, simplify_saved), _by_simple_name(live, simplify_live)
        names = {saved[name]: ours[name] for name in saved.keys() & ours.keys()}
        if (len(saved), len(ours)) == (len(weights), len(live)) and len(names) > matches:
            matches, best = len(names), (names, simplify_saved, simplify_live)
    if best is None:
        return weights
    names, simplify_saved, simplify_live = best
    # A weight that matches nothing keeps its name, unless another has taken that.
    taken = set(names.values())
    result: Any = collections.OrderedDict(
        (names.get(name, f"{name} (unmatched)" if name in taken else name), values)
        for name, values in weights.items()
    )
    # torch keeps each module's version here. A wrapped module follows its wrapper, and so counts.
    versions = {
        _module_name(name, simplify_saved): version
        for name, version in torch_private.module_versions(weights).items()
    }
    renamed_versions = {
        name: versions.get(_module_name(name, simplify_live), {})
        for name in torch_private.module_versions(live)
    }
    torch_private.set_module_versions(result, renamed_versions)
    return result


def _ways(names: Collection[str]) -> Iterator[_Simplify]:
    """From the safest to the boldest."""

    def surely(path: list[str]) -> list[str]:
        return [part for part in path if part not in _WRAPPED]

    yield surely
    paths = [surely(name.split(".")[:-1]) for name in names]
    depth = 0
    while paths and all(path[depth : depth + 1] == [_MAYBE_WRAPPED] for path in paths):
        depth += 1
    yield lambda path: surely(path)[depth:]
    yield lambda path: [part for part in surely(path) if part != _MAYBE_WRAPPED]


def _by_simple_name(names: Collection[str], simplify: _Simplify) -> dict[tuple[str, ...], str]:
    split = ((name.split("."), name) for name in names)
    return {(*simplify(parts[:-1]), parts[-1]): name for parts, name in split}


def _module_name(name: str, simplify: _Simplify) -> str:
    return ".".join(simplify(name.split(".")))
