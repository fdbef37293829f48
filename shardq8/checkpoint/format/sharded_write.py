"""Writes the sharded layout: a file per rank, the rest in a torch file, and the manifest last.

File names carry a random tag. So a save into an existing checkpoint touches none of its files, and
replacing the manifest switches from the old to the new in one step, on any file system.
"""

import contextlib
import dataclasses
import io
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from shardq8 import _rowmajor
from shardq8.checkpoint import tree
from shardq8.checkpoint.format import manifest, safetensors, sealed, single
from shardq8.checkpoint.format.manifest import File, Manifest, Piece, Stored
from shardq8.checkpoint.store import atomic, folders
from shardq8.checkpoint.store.location import Location
from shardq8.comm.group import Group
from shardq8.optim.state.saved import TensorShard, is_shard


@dataclass(frozen=True)
class _Slice:
    """Elements `start` to `stop` of a whole tensor. `held` begins at its element `first`."""

    key: str
    start: int
    stop: int
    held: Tensor
    first: int

    @property
    def name(self) -> str:
        return f"{self.key}@{self.start}"

    def values(self) -> Tensor:
        return _rowmajor.read(self.held.detach(), self.start - self.first, self.stop - self.first)


@dataclass(frozen=True)
class Plan:
    """What one rank has to write."""

    slices: list[_Slice]
    tensors: dict[str, Stored]
    """The manifest's records, whose pieces are added once they are written."""
    rest: Any
    rest_crc32: int | None = None
    """Set once `rest` has been turned into bytes."""

    def snapshot(self) -> "Plan":
        """Returns a copy on the host, which training cannot change."""
        slices = [
            dataclasses.replace(each, held=each.values().to("cpu", copy=True), first=each.start)
            for each in self.slices
        ]
        rest = io.BytesIO()
        crc32 = sealed.write(self.rest, rest)
        # Not getbuffer(): Python 3.12.1 crashes when it collects such a view in a failed save.
        return Plan(slices, self.tensors, rest.getvalue(), crc32)


def make_plan(content: Any, replicated: Sequence[Tensor], group: Group) -> Plan:
    """Divides rank 0's `content`: each rank writes its shards, and 1/N of the `replicated`."""
    numbers = {
        safetensors.identity(t): number for number, t in enumerate(replicated) if _is_storable(t)
    }
    tensors: dict[str, Stored] = {}
    weights: dict[int, str] = {}
    states: dict[tree.Path, str] = {}
    shards: dict[int, str] = {}

    def describe(path: tree.Path, values: Tensor, shape: list[int], kind: str) -> str:
        key = "/".join(map(str, path))
        while key in tensors:
            key += "'"
        tensors[key] = Stored(safetensors.DTYPE_NAMES[values.dtype], shape, kind, [])
        return key

    def is_spread(node: Any) -> bool:
        return is_shard(node) or (_is_storable(node) and safetensors.identity(node) in numbers)

    def mark(path: tree.Path, node: TensorShard | Tensor) -> dict[str, str]:
        if isinstance(node, TensorShard):
            if id(node) not in shards:
                shape, kind = list(node.shape or [node.total]), "weight" if node.shape else "state"
                states[path] = shards[id(node)] = describe(path, node.values, shape, kind)
            return {manifest.MARKER: shards[id(node)]}
        number = numbers[safetensors.identity(node)]
        if number not in weights:  # tied weights are stored once
            weights[number] = describe(path, node, list(node.shape), "weight")
        return {manifest.MARKER: weights[number]}

    rest = tree.replace(content, is_spread, mark) if group.rank == 0 else None
    weights, states = group.rank_zeros((weights, states))

    slices = []
    for path, shard in tree.find(content, is_shard).items():
        if path in states:
            stop = shard.start + shard.values.numel()
            slices += _cut(states[path], shard.values, shard.start, shard.start, stop)
    total = sum(replicated[number].nbytes for number in weights)
    edges = [total * rank // group.size for rank in (group.rank, group.rank + 1)]
    for number, key in weights.items():
        weight = replicated[number]
        start, stop = (min(max(edge, 0), weight.nbytes) // weight.itemsize for edge in edges)
        slices += _cut(key, weight, 0, start, stop)
        edges = [edge - weight.nbytes for edge in edges]
    return Plan(slices, tensors, rest)


def _is_storable(node: Any) -> bool:
    plain = safetensors.is_dense(node) and not node.is_conj()
    return plain and node.dtype in safetensors.DTYPE_NAMES and node.numel() > 0


def _cut(key: str, held: Tensor, first: int, start: int, stop: int) -> list[_Slice]:
    spans = _rowmajor.spans(start, stop, manifest.MOST_PIECE_BYTES // held.itemsize)
    return [_Slice(key, begin, end, held, first) for begin, end in spans]


def write(plan: Plan, target: Location, group: Group) -> None:
    with contextlib.ExitStack() as claims:
        with group.together():
            draft = None
            if group.rank == 0:
                in_place = folders.writes_in_place(target)
                draft = folders.claim_folder(target, in_place, claims)
        path, tag = group.rank_zeros(draft and (draft.target.parent.path, draft.tag))
        folder = Location(target.fs, path)
        own, rest = f"rank-{group.rank:05d}-{tag}.safetensors", f"rest-{tag}.pt"
        try:
            with group.together():
                if folder.is_local and group.rank:  # it may have a disk of its own, as found below
                    folder.make_folder()
                receipt = _write_slices(plan.slices, folder, own, group.rank)
                rest_file = _write_rest(plan, folder, rest) if group.rank == 0 else None
            receipts = group.collect(receipt)
            with group.together():
                if draft and rest_file:
                    _require_visible([file for file, _ in receipts], draft)
                    contents = _assemble(plan, rest_file, receipts)
        except OSError:
            # Rank 0 removes only what it sees. After a lost connection it may yet commit this file.
            with contextlib.suppress(OSError):
                (folder / own if folder == target else folder).delete()
            raise
        with group.together(), claims:
            if draft:
                with draft.create() as file:
                    file.write(contents)
                draft.publish()
                if folder != target:
                    atomic.publish(folder, target)


def _write_slices(
    slices: list[_Slice], folder: Location, name: str, rank: int
) -> tuple[File, list[tuple[str, Piece]]]:
    entries = [
        safetensors.Entry(p.name, p.held.dtype, [p.stop - p.start], map(_Slice.values, [p]))
        for p in slices
    ]
    with (folder / name).create() as file:
        written = safetensors.write(entries, file)
    folder.sync()
    pieces = [
        (p.key, Piece(p.start, p.stop - p.start, rank, *written.entries[p.name])) for p in slices
    ]
    return File(name, written.size, written.header_size, written.header_crc32), pieces


def _write_rest(plan: Plan, folder: Location, name: str) -> File:
    with (folder / name).create() as file:
        if (crc32 := plan.rest_crc32) is None:
            crc32 = sealed.write(plan.rest, file)
        else:
            file.write(plan.rest)
    return File(name, (folder / name).size(), 0, crc32)


def _require_visible(files: list[File], draft: atomic.Draft) -> None:
    folder = draft.target.parent
    names = set(folder.names())
    draft.require_claim()
    for rank, file in enumerate(files):
        if file.name not in names:
            raise OSError(
                f"Rank 0 cannot see the file that rank {rank} wrote to {folder}. The sharded "
                "layout needs a file system that all ranks share. Otherwise use layout='single'."
            )


def _assemble(plan: Plan, rest: File, receipts: list[Any]) -> bytes:
    tensors = {key: dataclasses.replace(stored, pieces=[]) for key, stored in plan.tensors.items()}
    for _, pieces in receipts:
        for key, piece in pieces:
            tensors[key].pieces.append(piece)
    for key, stored in tensors.items():
        ranges = ((piece.start, piece.count) for piece in stored.pieces)
        single.require_covered(repr(key), math.prod(stored.shape), ranges)
    return Manifest(rest, [file for file, _ in receipts], tensors).to_bytes()
