"""Decides which parameter each saved state belongs to. docs/migrating.md gives the rules."""

import collections
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from shardq8.errors import CheckpointError

Names = Sequence[str | None]

# What torch.compile, activation checkpointing, FSDP and Fabric put into a name.
_WRAPPERS = re.compile(
    r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module|_forward_module)\."
)
_PARAMETRIZED = re.compile(r"(?<![^.])parametrizations\.([^.]+)\.original([01]?)$")
# The older weight_norm has these suffixes, and torch loads its weights into the newer one.
_WEIGHT_NORM = {"": "", "0": "_g", "1": "_v"}
_DDP = re.compile(r"(?<![^.])module\.")


class Place(NamedTuple):
    """A parameter of the running optimizer."""

    name: str | None
    shape: tuple[int, ...]
    group: int


class Match(NamedTuple):
    entries: dict[int, Mapping[str, Any]]
    """The saved state, by its parameter's position in the running optimizer."""
    renamed: list[tuple[str, str]]
    """The old and new names of those that went by position although both sides have names."""


def match(state_dict: Mapping[str, Any], places: Sequence[Place], given: Names) -> Match:
    """`given` are the running optimizer's `param_names`. The groups' sizes must agree already."""
    keys = [str(key) for group in state_dict["param_groups"] for key in group["params"]]
    entries = _by_position(state_dict["state"], keys)
    saved = _saved_names(state_dict, keys, entries, places, given)
    found = max(_by_spelling(saved, [place.name for place in places]), key=len)
    found = {old: new for old, new in found.items() if old in entries or old != new}
    moved = {new: old for old, new in found.items() if old != new}
    for new, old in moved.items():
        # Hyperparameters, and schedulers, go by a group's position.
        if places[old].group != places[new].group:
            raise CheckpointError(
                f"Parameter {saved[old]!r} was saved in param group {places[old].group}, and is "
                "now in another, so it would get the wrong hyperparameters."
            )
    taken = set(found.values())
    free = collections.Counter(p[1:] for at, p in enumerate(places) if at not in taken)
    renamed = []
    for old in sorted(entries.keys() - found.keys()):
        if moved and (old in taken or free[places[old][1:]] > 1):
            new = min(moved)
            raise CheckpointError(
                f"No parameter is named {saved[old]!r} any more, and its position is no guide, "
                f"since {saved[moved[new]]!r} has moved. Give the state its new name in a hook: "
                "optimizer.register_load_state_dict_pre_hook(rename), where rename(optimizer, "
                "saved) sets the 'name' of each entry of saved['state'], or in a file of "
                "torch.optim changes each group's 'param_names'."
            )
        found[old] = old
        if (was := saved[old]) and (now := places[old].name):
            renamed.append((was, now))
    return Match({found[old]: entry for old, entry in entries.items()}, renamed)


def _by_position(
    state: Mapping[Any, Mapping[str, Any]], keys: Sequence[str]
) -> dict[int, Mapping[str, Any]]:
    # torch.distributed.checkpoint fills an entry's tensors in place, under the key 0, and puts
    # its other values under the key "0".
    merged: dict[str, dict[str, Any]] = collections.defaultdict(dict)
    for key in sorted(state, key=lambda key: isinstance(key, str)):
        merged[str(key)].update(state[key])
    positions = {key: at for at, key in reversed(list(enumerate(keys)))}
    entries: dict[int, Mapping[str, Any]] = {}
    for key, entry in merged.items():
        if any(value is not None for value in entry.values()):
            if key not in positions:
                raise CheckpointError(
                    f"The state dict has state for {key!r}, which is in no group."
                )
            entries[positions[key]] = entry
    return entries


def _saved_names(
    state_dict: Mapping[str, Any],
    keys: Sequence[str],
    entries: Mapping[int, Mapping[str, Any]],
    places: Sequence[Place],
    given: Names,
) -> Names:
    """One for each position. None where there is no name to trust."""
    if not all(key.isdecimal() for key in keys):
        return _unique(keys)  # torch's get_state_dict uses the model's names as keys
    listed = [name for group in state_dict["param_groups"] for name in group.get("param_names", ())]
    own = [entries.get(at, {}).get("name") for at in range(len(keys))]
    if len(listed) != len(keys):
        return _unique(own)
    names = [ours or theirs for ours, theirs in zip(own, listed, strict=True)]
    if listed == given and listed in (names, [place.name for place in places]):
        # The user's own names say that nothing moved. The hooks in torch's docs, which move
        # entries between positions, leave the state dict so.
        return [None] * len(keys)
    return _unique(names)


def _unique(names: Sequence[object]) -> Names:
    counts = collections.Counter(name for name in names if isinstance(name, str))
    return [name if isinstance(name, str) and counts[name] == 1 else None for name in names]


def _by_spelling(saved: Names, live: Names) -> Iterator[dict[int, int]]:
    """From saved positions to live ones, under ever looser spellings of the names."""
    for old, new in zip(_spellings(saved), _spellings(live), strict=True):
        positions = {name: at for at, name in enumerate(_unique(new)) if name}
        found = {at: positions[name] for at, name in enumerate(_unique(old)) if name in positions}
        yield found
        if len(found) == sum(map(bool, saved)):
            return


def _spellings(names: Names) -> Iterator[Names]:
    yield names
    bare = [name and _bare(name) for name in names]
    yield bare
    yield _without_common_start(bare)
    bare = [name and _DDP.sub("", name) for name in bare]  # last, since a layer may be so named
    yield bare
    yield _without_common_start(bare)


def _without_common_start(names: Names) -> Names:
    """Any module around the whole model. It shows only where every name is known."""
    paths = [(name or "").split(".") for name in names]
    columns = zip(*(path[:-1] for path in paths), strict=False)
    depth = len(list(itertools.takewhile(lambda parts: len(set(parts)) == 1, columns)))
    return [".".join(path[depth:]) or None for path in paths]


def _bare(name: str) -> str:
    """Without the traces of wrappers, of pruning and of parametrizations."""
    name = _WRAPPERS.sub("", name).removesuffix("_orig")
    return _PARAMETRIZED.sub(lambda found: found[1] + _WEIGHT_NORM[found[2]], name)
