"""Reads a folder of torch.distributed.checkpoint, as FSDPStrategy and ModelParallelStrategy write.

torch's FileSystemReader reads the tensors. We unpickle the index and the other values ourselves,
since torch would let them run any code.
"""

import functools
import io
import itertools
import math
import pathlib
import pickle
from collections.abc import Mapping, Sequence
from typing import IO, Any

import torch
from torch import Tensor

from shardq8._compat import peers_private
from shardq8.checkpoint.format import sealed
from shardq8.checkpoint.peers import old_enums
from shardq8.checkpoint.peers.on_disk import TRAINERS_KEY, TensorOnDisk, load_file
from shardq8.checkpoint.store.location import Location
from shardq8.comm.group import Group
from shardq8.errors import CheckpointError

LIBRARY = "torch.distributed.checkpoint"
_INDEX, _LIGHTNINGS = ".metadata", "meta.pt"
_MOST_COMPRESSION = 100  # torch can compress the files with zstd


def wrote(location: Location, names: Sequence[str]) -> bool:
    return _INDEX in names or any(name.endswith(".distcp") for name in names)


def read(location: Location, group: Group, weights_only: bool | None) -> tuple[dict[str, Any], int]:
    """Returns the content and its size on disk."""
    folder = _Folder(location, weights_only)
    content = folder.content()
    if (location / _LIGHTNINGS).is_file():
        content |= load_file(location / _LIGHTNINGS, weights_only)
    elif len(content) == 1 and "model" in (inner := next(iter(content.values()))):
        content = inner  # torch's tutorial saves everything under one key
    if "optim" in content:
        content.setdefault("optimizer", content.pop("optim"))
    for each in content.values():
        if isinstance(each, dict) and "param_groups" in each:
            each.setdefault("state", {})  # an empty dict leaves no trace in the index
    if TRAINERS_KEY in content:
        if "state_dict" not in content:
            content["state_dict"] = content.pop("model")
        keys = itertools.takewhile(content.__contains__, map("optimizer_{}".format, range(1 << 16)))
        if states := [content.pop(key) for key in keys]:
            content["optimizer_states"] = states
    return content, folder.size


class _IndexUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module in ("pathlib", "pathlib._local"):  # where it was saved, which nothing reads
            return pathlib.PurePosixPath
        if f"{module}.{name}" == old_enums.GETATTR:
            return old_enums.member
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if is_dtype or name in peers_private.DCP_METADATA_NAMES.get(module, "").split():
            return super().find_class(module, name)
        raise CheckpointError(
            f"its {_INDEX} holds {module}.{name}, which weights_only=True does not unpickle. If "
            "you trust the file, pass weights_only=False"
        )


class _Folder:
    """It also serves torch's reader as the file system, so that any URL works."""

    def __init__(self, location: Location, weights_only: bool | None) -> None:
        # Imported here, since it takes a second and most jobs never need it.
        from torch.distributed import checkpoint

        self._location, self._weights_only, self._dcp = location, weights_only, checkpoint
        names = set(location.names())
        if _INDEX not in names:
            raise CheckpointError(
                f"it holds files of {LIBRARY} but no {_INDEX}. Either the save did not finish, or "
                "a copy left out that hidden file"
            )
        unpickler = pickle.Unpickler if weights_only is False else _IndexUnpickler
        try:
            self._index = unpickler(io.BytesIO((location / _INDEX).read())).load()
        except (EOFError, pickle.UnpicklingError) as error:
            raise CheckpointError(f"its {_INDEX} is damaged ({error})") from error
        ends: dict[str, int] = {}
        for each in self._index.storage_data.values():
            end = each.offset + each.length
            ends[each.relative_path] = max(end, ends.get(each.relative_path, 0))
        for name, end in ends.items():
            if name not in names:  # which also keeps the index from naming a file elsewhere
                raise CheckpointError(f"its file {name!r} is missing. Every rank's file is needed")
            if (location / name).size() < end:
                raise CheckpointError(f"its file {name!r} is truncated")
        self.size = sum(ends.values())
        self._reader: Any = checkpoint.FileSystemReader(".")
        self._reader.fs = self  # type: ignore[assignment]
        self._reader.set_up_storage_reader(self._index, is_coordinator=False)

    def concat_path(self, _: object, name: str) -> Location:
        return self._location / name

    def create_stream(self, file: Location, mode: str) -> IO[bytes]:
        return file.open()

    def content(self) -> dict[str, Any]:
        """Reads all that is small, and leaves the weights and the moments on disk."""
        described = self._index.state_dict_metadata
        paths = {key: tuple((self._index.planner_data or {}).get(key, [key])) for key in described}
        encoded = {path[:-1] for path in paths.values() if path[-1] == "codec"}  # state of ours
        claimed, most = 0, self.size * _MOST_COMPRESSION
        values: dict[str, Any] = {}
        boxes: dict[str, tuple[int, int] | None] = {}
        for key, each in described.items():
            path = paths[key]
            if not isinstance(each, self._dcp.TensorStorageMetadata):
                boxes[key] = None
                continue
            if sum(math.prod(chunk.sizes) for chunk in each.chunks) < math.prod(each.size):
                raise CheckpointError(f"no rank saved some elements of {key!r}")
            dtype = each.properties.dtype
            if (claimed := claimed + math.prod(each.size) * dtype.itemsize) > most:
                raise CheckpointError(f"its {_INDEX} describes more than its files can hold")
            is_moment = path[-3:-2] == ("state",) and path[:-1] not in encoded
            is_large = is_moment or {"state", "param_groups"}.isdisjoint(path)
            if is_large and each.size and dtype.is_floating_point:
                values[key] = TensorOnDisk(each.size, dtype, functools.partial(self._elements, key))
            else:
                boxes[key] = 0, each.size[0] if each.size else 0
        values |= self._read(boxes)
        return peers_private.unflattened({key: values[key] for key in described}, paths)

    def _elements(self, key: str, start: int, stop: int) -> Tensor:
        width = math.prod(self._index.state_dict_metadata[key].size[1:])
        rows = self._read({key: (start // width, -(-stop // width))})[key]
        return rows.view(-1)[start % width :][: stop - start]

    def _read(self, boxes: Mapping[str, tuple[int, int] | None]) -> dict[str, Any]:
        """Reads a range of the rows of each tensor, and with None a value that is no tensor."""
        dcp, receiver, items = self._dcp, _Receiver(self._weights_only), []
        for key, rows in boxes.items():
            described = self._index.state_dict_metadata[key]
            if rows is None:
                plan = dcp.default_planner.create_default_local_load_plan({key: None}, self._index)
                items += plan.items
                continue
            sizes, offsets = list(described.size), [0] * len(described.size)
            if sizes:
                offsets[0], sizes[0] = rows[0], rows[1] - rows[0]
            box = dcp.ChunkStorageMetadata(torch.Size(offsets), torch.Size(sizes))
            items += dcp.planner_helpers.create_read_items_for_chunk_list(key, described, [box])
            dtype = described.properties.dtype
            receiver.values[key] = torch.empty(sizes, dtype=dtype, device="cpu")
        try:
            self._reader.read_data(dcp.LoadPlan(items), receiver).wait()
        except CheckpointError:
            raise
        except (AssertionError, EOFError, RuntimeError, pickle.UnpicklingError) as error:
            raise CheckpointError(f"torch cannot read one of its tensors ({error})") from error
        return receiver.values


class _Receiver:
    """Has the methods of a LoadPlanner through which torch's reader delivers what it has read."""

    def __init__(self, weights_only: bool | None) -> None:
        self._weights_only = weights_only
        self.values: dict[str, Any] = {}

    def load_bytes(self, item: Any, value: IO[bytes]) -> None:
        self.values[item.dest_index.fqn] = sealed.load(value, self._weights_only, mapped=False)

    def resolve_tensor(self, item: Any) -> Tensor:
        ranges = zip(item.dest_offsets, item.lengths, strict=True)
        return self.values[item.dest_index.fqn][tuple(slice(at, at + n) for at, n in ranges)]

    def commit_tensor(self, item: Any, tensor: Tensor) -> None:
        pass
