"""Decides which live tensor each saved weight and each saved state belongs to.

Both go by name, whatever wrappers the model had and has. State may also go by position, under the
rules in docs/migrating.md.
"""

import collections
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from shardq8._compat import torch_private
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
_BY_MODEL = "numbered_by_model"
_MOST_PARAMETERS = 1 << 24  # larger keys are addresses, as torch saved before 1.6


class _Spelling(NamedTuple):
    """Spells a name without some of the traces that wrappers leave in it."""

    wrappers: Sequence[re.Pattern[str]] = ()
    parametrizations: bool = False
    start: str = ""

    def of(self, name: str) -> str:
        for wrapper in self.wrappers:
            name = wrapper.sub("", name)
        if self.parametrizations:
            unpruned = name.removesuffix("_orig")
            name = _PARAMETRIZED.sub(lambda found: found[1] + _WEIGHT_NORM[found[2]], unpruned)
        return name.removeprefix(self.start)

    def of_each(self, names: Names) -> Names:
        return _unique([name and self.of(name) for name in names])


def without_wrappers(name: str) -> str:
    return _WRAPPERS.sub("", name)


def _spellings(names: Names, of_state: bool) -> Iterator[_Spelling]:
    """Yields ever looser spellings. Those of weights drop nothing but wrappers."""
    yield _Spelling()
    for wrappers in ([_WRAPPERS], [_WRAPPERS, _DDP]):  # DDP's last, since a layer may be so named
        yield (bare := _Spelling(wrappers, of_state))
        paths = [bare.of(name or "").split(".")[:-1] for name in names]
        start = ""
        for first, *others in zip(*paths, strict=False):  # a module around the whole model
            if set(others) - {first} or not (of_state or first == "module"):
                break
            start += f"{first}."
        yield bare._replace(start=start)


class _Pairing(NamedTuple):
    positions: dict[int, int]
    """This maps positions among the saved names to positions among the live ones."""
    saved: _Spelling
    live: _Spelling


def _pair_names(saved: Names, live: Names, of_state: bool) -> _Pairing:
    """Pairs the names under the strictest spelling that pairs the most."""
    best = _Pairing({}, _Spelling(), _Spelling())
    for spellings in zip(_spellings(saved, of_state), _spellings(live, of_state), strict=True):
        old, new = spellings[0].of_each(saved), spellings[1].of_each(live)
        positions = {name: at for at, name in enumerate(new) if name}
        found = {at: positions[name] for at, name in enumerate(old) if name in positions}
        if len(found) > len(best.positions) and (of_state or None not in (*old, *new)):
            best = _Pairing(found, *spellings)
        if len(best.positions) == sum(map(bool, saved)):
            break
    return best


def renamed_weights(weights: Mapping[Any, Any], live: Mapping[str, Any]) -> Mapping[Any, Any]:
    """Gives weights the names of the `live` state dict, as far as wrappers explain the two."""
    if not all(isinstance(name, str) for name in weights):
        return weights
    old, new = list(weights), list(live)
    pairing = _pair_names(old, new, of_state=False)
    if pairing.saved == _Spelling():
        return weights
    names = {old[saved]: new[at] for saved, at in pairing.positions.items()}
    # A weight that matches nothing keeps its name, unless another has taken that.
    taken = set(names.values())
    result: Any = collections.OrderedDict(
        (names.get(name, f"{name} (unmatched)" if name in taken else name), values)
        for name, values in weights.items()
    )
    # torch keeps each module's version here. A wrapped module follows its wrapper, and so counts.
    saved_versions = torch_private.module_versions(weights).items()
    versions = {pairing.saved.of(name and f"{name}."): each for name, each in saved_versions}
    modules = torch_private.module_versions(live)
    torch_private.set_module_versions(
        result, {name: versions.get(pairing.live.of(name and f"{name}."), {}) for name in modules}
    )
    return result


class Place(NamedTuple):
    """Describes one parameter of the running optimizer."""

    name: str | None
    shape: tuple[int, ...]
    group: int


class Match(NamedTuple):
    entries: dict[int, Mapping[str, Any]]
    """This holds the saved state, by its parameter's position in the running optimizer."""
    renamed: list[tuple[str, str]]
    """These old and new names were paired by position, since no spelling makes them equal."""


def match(state_dict: Mapping[str, Any], places: Sequence[Place], given: Names) -> Match:
    """Finds each saved entry's parameter. `given` are the running optimizer's `param_names`."""
    keys = [str(key) for group in state_dict["param_groups"] for key in group["params"]]
    entries = _by_position(state_dict["state"], keys)
    saved = _saved_names(state_dict, keys, entries, places, given)
    found = _pair_names(saved, [place.name for place in places], of_state=True).positions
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
    """Returns the saved name for each position, or None where there is no name to trust."""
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


def note_origin(checkpoint: Any) -> None:
    """Marks the optimizers of a checkpoint whose weights show that FSDPStrategy saved it."""
    if not isinstance(checkpoint, Mapping):
        return
    states = checkpoint.get("optimizer_states")
    if isinstance(states, list) and torch_private.came_from_fsdp(checkpoint.get("state_dict")):
        for state_dict in states:
            if isinstance(state_dict, dict):
                state_dict[_BY_MODEL] = True


def in_optimizer_order(
    state_dict: Mapping[str, Any], params: Sequence[Sequence[Tensor]], model: Sequence[Tensor]
) -> Mapping[str, Any]:
    """Lists each group's keys in the order of `params`, which are the running groups' members.

    Lightning's FSDPStrategy and ModelParallelStrategy number parameters as `model.parameters()`
    does and sort each group's numbers, and the result looks like torch's own numbering.
    """
    index = {id(param): at for at, param in enumerate(model)}
    groups = [list(group["params"]) for group in state_dict["param_groups"]]
    live = [[index.get(id(param), -1) for param in group] for group in params]
    if not (_are_sorted_numbers(groups) and _are_sorted_numbers(list(map(sorted, live)))):
        return state_dict
    reordered = [
        list(map(dict(zip(sorted(places), keys, strict=True)).__getitem__, places))
        for keys, places in zip(groups, live, strict=True)
    ]
    if reordered == groups:
        return state_dict
    listed = _joined(groups)
    if listed == list(range(len(listed))) and not state_dict.get(_BY_MODEL):
        # torch numbers them in this way too.
        could_be = groups == list(map(sorted, live))
        shapes = [tuple(param.shape) for param in _joined(params)]
        if not (could_be and _was_renumbered(state_dict["state"], _joined(reordered), shapes)):
            return state_dict
    pairs = zip(state_dict["param_groups"], reordered, strict=True)
    # Its `param_names` have the order of the optimizer that saved it, and the numbers say more.
    unnamed = [
        {key: value for key, value in group.items() if key != "param_names"} | {"params": keys}
        for group, keys in pairs
    ]
    return {**state_dict, "param_groups": unnamed}


def _are_sorted_numbers(groups: Sequence[Sequence[Any]]) -> bool:
    keys = _joined(groups)
    return (
        all(type(key) is int and 0 <= key < _MOST_PARAMETERS for key in keys)
        and len(set(keys)) == len(keys)
        and all(list(group) == sorted(group) for group in groups)
    )


def _was_renumbered(
    state: Mapping[Any, Mapping[str, Any]], keys: Sequence[int], shapes: Sequence[tuple[int, ...]]
) -> bool:
    """Says whether the running parameters' state is under `keys`, and not under 0, 1, 2..."""
    fits, fits_as_is = (_shapes_fit(state, each, shapes) for each in (keys, range(len(keys))))
    if fits != fits_as_is:
        return fits
    # Renumbering leaves the entries in the optimizer's order. torch's own ascend, unless some
    # parameters got their first gradient later than others, and so have taken fewer steps.
    order = list(state)
    if not fits or not set(order) <= set(keys) or order == sorted(order):
        return False
    steps = {float(entry.get("step", 0)) for entry in state.values()}
    is_ours = all("codec" in entry for entry in state.values())  # ours always ascend
    if is_ours or (len(steps) == 1 and order == [key for key in keys if key in state]):
        return True
    raise CheckpointError(
        "Its parameters could be numbered by the optimizer's order, as torch does, or by the "
        "model's, as FSDPStrategy and ModelParallelStrategy do, and a param group has another "
        "order than the model. If one of those two saved it, list each group's parameters in the "
        "model's order. Otherwise sort the saved state: saved['state'] = "
        "dict(sorted(saved['state'].items())), in the file or in a load_state_dict pre-hook."
    )


def _shapes_fit(
    state: Mapping[Any, Mapping[str, Any]], keys: Sequence[int], shapes: Sequence[tuple[int, ...]]
) -> bool:
    for key, shape in zip(keys, shapes, strict=True):
        entry = state.get(key, {})
        saved = [tuple(each.shape) for each in entry.values() if isinstance(each, Tensor)]
        if "shape" in entry:
            saved = [tuple(entry["shape"])]
        if any(saved) and shape not in saved:
            return False
    return True


def _joined(groups: Sequence[Sequence[Any]]) -> list[Any]:
    return list(itertools.chain.from_iterable(groups))
