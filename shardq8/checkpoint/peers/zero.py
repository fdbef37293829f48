"""Reads a checkpoint of DeepSpeed, with ZeRO at any stage.

Each rank saved flat partitions of its fp32 weights, and moments that are laid out just like them.
So DeepSpeed's own reader of the weights also tells where each parameter's moments are.
"""

import functools
import importlib.util
import itertools
import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from shardq8._compat import peers_private
from shardq8._text import printable
from shardq8.checkpoint.peers import old_enums
from shardq8.checkpoint.peers.on_disk import TRAINERS_KEY, TensorOnDisk, load_file
from shardq8.checkpoint.store.location import Location
from shardq8.comm.group import Group
from shardq8.errors import CheckpointError
from shardq8.optim.export import export_state_dict
from shardq8.optim.state import schema

LIBRARY = "DeepSpeed"
_MODEL, _OPTIMIZER, _TAG = "_model_states.pt", "_optim_states.pt", "latest"
_OF_ONE_MODEL = re.compile(r"(?:(?:bf16_|fp16_)?zero_pp_rank_(\d+)_)?mp_rank_00_\w+_states\.pt")
_DEEPSPEEDS_OWN = re.compile(
    r"module|optimizer|buffer_names|(frozen_)?param_(shapes|fragments)|shared_params|ds_\w+"
    r"|(dp|mp)_world_size|sparse_tensor_module_names|universal_checkpoint_info"
    r"|checkpoint_parallel_dim\w+"
)
_FlatGroups = list[list[Tensor]]
"""Holds each rank's partition of each group of parameters."""


def wrote(location: Location, names: Sequence[str]) -> bool:
    """Recognises the folder of one tag, and the folder above it."""
    has_tags = "zero_to_fp32.py" in names or (_TAG in names and (location / _TAG).is_file())
    return has_tags or any(name.endswith((_MODEL, _OPTIMIZER)) for name in names)


def read(location: Location, group: Group, weights_only: bool | None) -> tuple[dict[str, Any], int]:
    """Returns the content and its size on disk."""
    if importlib.util.find_spec("deepspeed") is None:
        raise CheckpointError("DeepSpeed wrote it, so reading it needs `pip install deepspeed`")
    folder = _folder_of_tag(location)
    names = _files_by_rank(folder)
    already_safe = torch.serialization.get_safe_globals()
    plain = [cls for cls in peers_private.deepspeeds_plain_classes() if cls not in already_safe]
    with torch.serialization.safe_globals([*plain, (old_enums.member, old_enums.GETATTR)]):
        files = {  # the ranks divide the checksums among them, or each would read everything
            name: load_file(folder / name, weights_only, verify=at % group.size == group.rank)
            for at, name in enumerate(names)
        }
    models = [files[name] for name in names if name.endswith(_MODEL)]
    ranks = [files[name]["optimizer_state_dict"] for name in names if name.endswith(_OPTIMIZER)]
    if not models:
        raise CheckpointError(
            f"it has no file *{_MODEL}. Pass the folder of one of DeepSpeed's tags"
        )
    first = models[0]
    weights, optimizer = dict(first["module"]), first.get("optimizer")
    if ranks:
        partitions = _Partitions(models, ranks)
        weights, optimizer = partitions.weights(), partitions.optimizer(quiet=group.rank != 0)
    elif names[0].startswith("zero_pp"):
        raise CheckpointError(f"ZeRO-3 keeps the weights in *{_OPTIMIZER}, and those are missing")
    elif optimizer:  # without ZeRO, where a wrapper for 16-bit weights may hold the state
        optimizer = optimizer.get("optimizer_state_dict", optimizer)
    content = {k: v for k, v in first.items() if not _DEEPSPEEDS_OWN.fullmatch(str(k))}
    if TRAINERS_KEY in content:
        content["state_dict"] = weights
        content |= {"optimizer_states": [optimizer]} if optimizer else {}
    else:
        content |= {"model": weights} | ({"optimizer": optimizer} if optimizer else {})
    return content, sum((folder / name).size() for name in names)


def _folder_of_tag(location: Location) -> Location:
    names = location.names()
    if _TAG not in names:
        return location
    tag = (location / _TAG).read(0, 4096).decode(errors="replace").strip()
    if tag not in names or not (location / tag).is_folder():
        raise CheckpointError(f"its file {_TAG!r} names {tag!r}, which is not a folder in it")
    return location / tag


def _files_by_rank(folder: Location) -> list[str]:
    ranks = {}
    for name in folder.names():
        if name.endswith((_MODEL, _OPTIMIZER)):
            if not (found := _OF_ONE_MODEL.fullmatch(name)):
                raise CheckpointError(
                    f"its file {name!r} comes from tensor, pipeline or expert parallelism, which "
                    "shardq8 does not have. Export the weights with DeepSpeed, and load those"
                )
            ranks[name] = int(found[1] or 0)
    return sorted(ranks, key=lambda name: (ranks[name], name))


class _Partitions:
    """Puts the parameters and their state together from what the ranks saved."""

    def __init__(self, models: Sequence[Any], ranks: Sequence[Any]) -> None:
        self._models, self._ranks, self._shapes = models, ranks, models[0]["param_shapes"]
        self._is_zero_3 = "fp32_flat_groups" in ranks[0]
        counts = ranks[0]["partition_count"]
        counts = set(counts) if isinstance(counts, list) else {counts}
        if len(counts) > 1 or "ds_zero_partition_groups" in ranks[0]:
            raise CheckpointError("it comes from expert parallelism, which shardq8 does not have")
        for ending, files in {_OPTIMIZER: ranks, _MODEL: models}.items():
            if {len(files)} != counts and (ending == _OPTIMIZER or self._is_zero_3):
                raise CheckpointError(
                    f"{min(counts)} ranks saved it, and it has {len(files)} files *{ending}. If "
                    "the job had several nodes, copy the files of all into one folder"
                )
        key = "fp32_flat_groups" if self._is_zero_3 else "single_partition_of_fp32_groups"
        self._masters: _FlatGroups = [[flat.detach() for flat in rank[key]] for rank in ranks]

    def weights(self) -> dict[str, Any]:
        """Takes the fp32 master of each trained weight, and all else as the model saved it."""
        first = self._models[0]
        weights = dict(first["module"])
        found = self._cut(self._masters, range(len(self._shapes)))
        for name, shape in (first.get("frozen_param_shapes") or {}).items():
            if self._is_zero_3:
                fragments = [each["frozen_param_fragments"][name] for each in self._models]
                read_some = functools.partial(_from_joined, fragments, 0)
                found[name] = TensorOnDisk(shape, fragments[0].dtype, read_some)
        aliases = first["shared_params"].items()
        return weights | found | {name: found[same] for name, same in aliases if same in found}

    def optimizer(self, quiet: bool) -> dict[str, Any] | None:
        """Warns and returns None if the state cannot be used, so that the weights still load."""
        try:
            return self._optimizer()
        except _UnusableState as cause:
            if not quiet:
                message = f"shardq8 reads only the weights of this ZeRO checkpoint: {cause}."
                warnings.warn(printable(message), stacklevel=1)
            return None

    def _optimizer(self) -> dict[str, Any]:
        key = "optimizer_state_dict" if self._is_zero_3 else "base_optimizer_state"
        saved = [rank.get(key) for rank in self._ranks]
        if not all(isinstance(each, Mapping) for each in saved):
            raise _UnusableState("it has no param groups, as with elastic_checkpoint")
        saved = [export_state_dict(each) if schema.HEADER in each else each for each in saved]
        # DeepSpeed may shuffle a group. The model's order is that of most optimizers.
        order = {name: at for at, name in enumerate(self._models[0]["module"])}
        state: dict[str, Any] = {}
        groups = []
        for group in saved[0]["param_groups"]:
            if group.get("bias_correction") is False:
                raise _UnusableState("its optimizer had bias_correction=False, and ours cannot")
            names = [name for number in group["params"] for name in self._shapes[number]]
            names.sort(key=lambda name: order.get(name, 0))
            settings = {k: v for k, v in group.items() if k not in ("param_names", "step")}
            groups.append(settings | {"params": names})
            for number in group["params"]:
                entries = [each["state"].get(number, {}) for each in saved]
                if "step" in group:  # where some of DeepSpeed's own optimizers count
                    entries = [each and {"step": group["step"]} | each for each in entries]
                state |= self._entries(number, entries)
        return {"state": state, "param_groups": groups}

    def _entries(self, number: int, of_ranks: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        """Makes an entry for each parameter of one flat group, out of each rank's entry for it."""
        if len({float(each.get("step", 0)) for each in of_ranks}) > 1:
            raise CheckpointError("its files are from different steps, so a save did not finish")
        entries: dict[str, Any] = {name: {} for name in self._shapes[number]}
        for key, value in of_ranks[0].items():
            if isinstance(value, Tensor) and value.dim() and value.is_floating_point():
                flat = [[each[key]] for each in of_ranks]
                sizes = zip(flat, self._masters, strict=True)
                if any(len(own) < len(masters[number]) for (own,), masters in sizes):
                    raise _UnusableState(f"its state {key!r} has no value for each weight")
                for name, moment in self._cut(flat, [number]).items():
                    entries[name][key] = moment
            elif isinstance(value, Mapping) or (isinstance(value, Tensor) and value.dim()):
                raise _UnusableState(f"its state {key!r} is quantized across parameters")
            else:
                for entry in entries.values():  # torch's optimizers count in place
                    entry[key] = value.clone() if isinstance(value, Tensor) else value
        return {name: entry for name, entry in entries.items() if entry}

    def _cut(self, flat: _FlatGroups, numbers: Sequence[int]) -> dict[str, TensorOnDisk]:
        """Cuts partitions that are laid out as these groups of the master weights are."""
        found = {}
        for at, number in enumerate(numbers):
            shapes, partitions = self._shapes[number], [rank[at] for rank in flat]
            if self._is_zero_3:
                cut = peers_private.zero_parameters(True, [[p] for p in partitions], [shapes])
                readers = {k: functools.partial(_from_gathered, v) for k, v in cut.items()}
            else:  # DeepSpeed joins a whole group in memory, so it is given no values
                hollow = [[rank[number].to("meta")] for rank in self._masters]
                paddings = self._ranks[0].get("param_alignment_paddings")
                cut = peers_private.zero_parameters(
                    False, hollow, [shapes], paddings and [paddings[number]]
                )
                readers = {
                    name: functools.partial(_from_joined, partitions, view.storage_offset())
                    for name, view in cut.items()
                }
            for name, read_some in readers.items():
                found[name] = TensorOnDisk(torch.Size(shapes[name]), partitions[0].dtype, read_some)
        return found


class _UnusableState(Exception):
    """Says why the optimizer's state cannot be read, although the weights can."""


def _from_gathered(gathered: Any, start: int, stop: int) -> Tensor:
    whole = gathered.contiguous().view(-1)
    return whole if stop - start == len(whole) else whole[start:stop].clone()


def _from_joined(partitions: Sequence[Tensor], offset: int, start: int, stop: int) -> Tensor:
    """Returns a range of a tensor that begins at `offset` in the partitions, laid end to end."""
    firsts = itertools.accumulate(map(Tensor.numel, partitions), initial=-offset)
    pairs = zip(partitions, firsts, strict=False)
    return torch.cat([flat.view(-1)[max(start - at, 0) : max(stop - at, 0)] for flat, at in pairs])
