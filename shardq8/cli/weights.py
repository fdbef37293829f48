"""Lists the weights in a model's files, without reading their values."""

import json
import math
import re
import zipfile
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import IO, Any, NamedTuple

import torch
from torch import Tensor, nn

from shardq8.checkpoint import tree
from shardq8.checkpoint.format import manifest, sealed, sharded_read
from shardq8.checkpoint.format.pretrained import FILE_NAMES
from shardq8.checkpoint.format.safetensors import DTYPE_NAMES, is_dense
from shardq8.checkpoint.restoring import WEIGHT_KEYS
from shardq8.checkpoint.store import folders
from shardq8.checkpoint.store.location import Location
from shardq8.cli import limits, reading
from shardq8.errors import CheckpointError

_TORCH_SIGNATURES = (b"PK", b"\x80\x02")
_LONGEST_KEY = 200
_OR_COUNT = "or the number of parameters, like 7B"


class Weight(NamedTuple):
    name: str
    dtype: str
    """This is the dtype's name in safetensors."""
    shape: tuple[int, ...]

    @property
    def numel(self) -> int:
        return math.prod(self.shape)


def read(location: Location, trust: bool) -> list[Weight]:
    """Lists a model's weights, tied ones once. Only the sharded layout leaves out buffers."""
    kind = location.kind()
    if kind is None:
        raise FileNotFoundError(
            f"{location} does not exist. Pass a model's file or folder, {_OR_COUNT}."
        )
    if kind == "directory":
        names = location.names()
        if folders.MANIFEST in names or any(map(folders.is_data_file, names)):
            return _in_sharded(location, trust)
        name = next((name for name in FILE_NAMES if name in names), None)
        if name is None:
            raise FileNotFoundError(
                f"{location} holds none of {', '.join((folders.MANIFEST, *FILE_NAMES))}. "
                f"Pass the file of weights or its index, {_OR_COUNT}."
            )
        location /= name
    if (part := re.search(r"-\d+-of-(\d+)\.\w+$", location.name)) and int(part[1]) > 1:
        raise ValueError(f"{location} is one part of a model. Pass its folder, {_OR_COUNT}.")
    folders.require_whole(location)
    files = _indexed(location) if location.name.endswith(".json") else [location]
    weights = [weight for file in files for weight in _in_file(file, trust)]
    return _without_tied_head(weights, location.parent / "config.json")


def block_sizes(sizes: Mapping[str, int], depth: int = 0) -> Iterator[int]:
    """Takes each weight's size by name, and yields the sizes of the blocks that stage 3 will find.

    A block is an outermost numbered module with a sibling of its class. A file shows no classes,
    so siblings count as alike if their weights have the same names.
    """
    children: dict[str, dict[str, int]] = defaultdict(dict)
    for name, size in sizes.items() if depth < limits.MOST_DEPTH else ():
        child, _, inner_name = name.partition(".")
        if inner_name:
            children[child][inner_name] = size
    kinds = Counter(frozenset(inner) for child, inner in children.items() if child.isdigit())
    for child, inner in children.items():
        if child.isdigit() and kinds[frozenset(inner)] > 1:
            yield sum(inner.values())
        else:
            yield from block_sizes(inner, depth + 1)


def _in_sharded(folder: Location, trust: bool) -> list[Weight]:
    with ExitStack() as files:
        file = sharded_read.open_manifest(folder, files)
        with sealed.blaming(folder / folders.MANIFEST):
            contents = manifest.parse(file.read())
    weights = [
        Weight(key, stored.dtype, tuple(stored.shape))
        for key, stored in contents.tensors.items()
        if stored.kind == "weight"
    ]
    # `convert` leaves weights in the rest file unless their key is "state_dict".
    return weights or _in_file(folder / contents.rest.name, trust)


def _indexed(index: Location) -> list[Location]:
    with sealed.blaming(index):
        try:
            names = sorted(set(_json(index)["weight_map"].values()))
            files = [index.parent / name for name in names]
        except (AttributeError, KeyError, RecursionError, TypeError, ValueError):
            raise CheckpointError(
                f"it is no index with a weight_map. Pass the model's folder, {_OR_COUNT}"
            ) from None
        for file in files:
            if not file.is_file():
                raise CheckpointError(f"{file} is missing. Download it, or pass a count like 7B")
    return files


def _json(file: Location) -> Any:
    return json.loads(file.read(0, manifest.MOST_BYTES)) if file.is_file() else None


def _in_file(file: Location, trust: bool) -> list[Weight]:
    with reading.blaming(file):
        start = file.read(0, 9)
        if start[8:] == b"{":
            return _in_safetensors(file, int.from_bytes(start[:8], "little"))
        if start.startswith(_TORCH_SIGNATURES):
            with file.open() as opened:
                if start.startswith(b"PK") and not zipfile.is_zipfile(opened):
                    raise CheckpointError(f"it is truncated. Pass a whole copy, {_OR_COUNT}")
                if not trust:
                    limits.check_torch_file(opened)
                return _in_content(_unread(opened, trust, file.is_local and start[:2] == b"PK"))
        if start == b"version h":
            raise CheckpointError("it is a Git LFS pointer. Run `git lfs pull`, or pass a count")
        raise CheckpointError(f"it is no safetensors or torch file. Pass one, {_OR_COUNT}")


def _unread(file: IO[bytes], trust: bool, can_map: bool) -> Any:
    """Loads the content, and leaves its tensors' values on disk."""
    try:
        with torch.serialization.skip_data():
            return sealed.load(file, not trust, mapped=False)
    except CheckpointError:
        if not can_map:
            raise
    return sealed.load(file, not trust, mapped=True)  # newer torch checks a sparse tensor's indices


def _in_safetensors(file: Location, header_bytes: int) -> list[Weight]:
    try:
        header = json.loads(file.read(8, 8 + min(header_bytes, manifest.MOST_BYTES)))
        header.pop("__metadata__", None)
        weights = [
            Weight(name, str(at["dtype"]), tuple(at["shape"])) for name, at in header.items()
        ]
        if sum(limits.check_shape(weight.shape) for weight in weights) < 2**63:
            return weights
    except (KeyError, RecursionError, TypeError, ValueError):
        pass
    raise CheckpointError(f"its header is truncated or damaged. Pass a whole copy, {_OR_COUNT}")


def _in_content(content: Any) -> list[Weight]:
    """Lists the tensors under the usual key, or else all that are outside optimizers."""
    content = tree.replace(content, lambda x: isinstance(x, nn.Module), lambda _, x: x.state_dict())
    if isinstance(content, Mapping):
        usual = (content[key] for key in WEIGHT_KEYS if isinstance(content.get(key), Mapping))
        content = next(usual, content)
    found = tree.find(content, lambda node: isinstance(node, Tensor) or reading.is_optimizer(node))
    distinct: dict[object, Weight] = {}
    for path, values in found.items():
        if isinstance(values, Tensor):
            dtype = DTYPE_NAMES.get(values.dtype, str(values.dtype))
            name = ".".join(str(key)[:_LONGEST_KEY] for key in path)
            memory = (is_dense(values) and values.data_ptr()) or id(values)
            count = limits.check_shape(values.shape)
            distinct.setdefault((memory, count), Weight(name, dtype, tuple(values.shape)))
    return list(distinct.values())


def _without_tied_head(weights: list[Weight], config: Location) -> list[Weight]:
    """Drops the second copy of a tied head, which some Hugging Face models store."""
    head = next((weight for weight in weights if weight.name == "lm_head.weight"), None)
    others = [weight for weight in weights if weight is not head]
    if head is None or all(weight.shape != head.shape for weight in others):
        return weights
    try:
        return others if _json(config)["tie_word_embeddings"] is True else weights
    except (KeyError, OSError, RecursionError, TypeError, ValueError):
        return weights
