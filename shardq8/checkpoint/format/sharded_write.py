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

import torch
from torch import Tensor, nn

from shardq8 import _rowmajor
from shardq8.checkpoint import leftovers, tree
from shardq8.checkpoint.format import manifest, safetensors, sealed, single
from shardq8.checkpoint.format.manifest import File, Manifest, Piece, Stored
from shardq8.checkpoint.store import atomic, folders, location
from shardq8.checkpoint.store.location import Location
from shardq8.comm.group import Group
from shardq8.optim.state.saved import TensorShard


@dataclass(frozen=True)
class _Part:
    """Elements `start` to `stop` of a tensor, which `source` holds from element `first` on."""

    key: str
    start: int
    stop: int
    source: Tensor
    first: int

    @property
    def name(self) -> str:
        return f"{self.key}@{self.start}"

    def values(self) -> Tensor:
        return _rowmajor.read(self.source.detach(), self.start - self.first, self.stop - self.first)


@dataclass(frozen=True)
class Job:
    """What one rank has to write."""

    parts: list[_Part]
    tensors: dict[str, Stored]
    """Still without their pieces."""
    rest: Any
    rest_crc32: int | None = None
    """Set once `rest` has been turned into bytes."""

    def snapshot(self) -> "Job":
        """A copy on the host, which training cannot change."""
        parts = [
            dataclasses.replace(part, source=part.values().to("cpu", copy=True), first=part.start)
            for part in self.parts
        ]
        rest = io.BytesIO()
        crc32 = sealed.write(self.rest, rest)
        # Not getbuffer(): Python 3.12.1 crashes when it collects such a view in a failed save.
        return Job(parts, self.tensors, rest.getvalue(), crc32)


def plan(content: Any, replicated: Sequence[Tensor], group: Group) -> Job:
    """Rank 0's `content` counts. The others add their shares, and their part of the weights."""
    numbers = {_identity(t): number for number, t in enumerate(replicated) if _is_storable(t)}
    tensors: dict[str, Stored] = {}
    weights: dict[int, str] = {}
    states: dict[tree.Path, str] = {}
    shares: dict[int, str] = {}

    def describe(path: tree.Path, values: Tensor, shape: list[int], kind: str) -> str:
        key = "/".join(map(str, path))
        while key in tensors:
            key += "'"
        tensors[key] = Stored(safetensors.DTYPE_NAMES[values.dtype], shape, kind, [])
        return key

    def is_spread(node: object) -> bool:
        return single.is_shard(node) or (_is_storable(node) and _identity(node) in numbers)

    def mark(path: tree.Path, node: TensorShard | Tensor) -> dict[str, str]:
        if isinstance(node, TensorShard):
            if id(node) not in shares:
                shape, kind = list(node.shape or [node.total]), "weight" if node.shape else "state"
                states[path] = shares[id(node)] = describe(path, node.values, shape, kind)
            return {manifest.MARKER: shares[id(node)]}
        number = numbers[_identity(node)]
        if number not in weights:  # tied weights are stored once
            weights[number] = describe(path, node, list(node.shape), "weight")
        return {manifest.MARKER: weights[number]}

    rest = tree.replace(content, is_spread, mark) if group.rank == 0 else None
    weights, states = group.rank_zeros((weights, states))

    parts = []
    for path, share in tree.find(content, single.is_shard).items():
        if path in states:
            stop = share.start + share.values.numel()
            parts += _cut(states[path], share.values, share.start, share.start, stop)
    total = sum(replicated[number].nbytes for number in weights)
    edges = [total * rank // group.size for rank in (group.rank, group.rank + 1)]
    for number, key in weights.items():
        weight = replicated[number]
        start, stop = (min(max(edge, 0), weight.nbytes) // weight.itemsize for edge in edges)
        parts += _cut(key, weight, 0, start, stop)
        edges = [edge - weight.nbytes for edge in edges]
    return Job(parts, tensors, rest)


def _is_storable(node: Any) -> bool:
    plain = type(node) in (Tensor, nn.Parameter) and node.layout == torch.strided
    plain = plain and not (node.is_conj() or node.is_meta or node.is_nested)
    return plain and node.dtype in safetensors.DTYPE_NAMES and node.numel() > 0


def _identity(tensor: Any) -> tuple[Any, ...]:
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _cut(key: str, source: Tensor, first: int, start: int, stop: int) -> list[_Part]:
    spans = _rowmajor.spans(start, stop, manifest.MOST_PIECE_BYTES // source.itemsize)
    return [_Part(key, begin, end, source, first) for begin, end in spans]


def write(job: Job, target: Location, group: Group) -> None:
    with contextlib.ExitStack() as claims:
        with group.together():
            draft = _begin(target, claims) if group.rank == 0 else None
        path, tag = group.rank_zeros(draft and (draft.target.parent.path, draft.tag))
        folder = Location(target.fs, path)
        own, rest = f"rank-{group.rank:05d}-{tag}.safetensors", f"rest-{tag}.pt"
        try:
            with group.together():
                if folder.is_local and group.rank:  # it may have a disk of its own, as found below
                    folder.make_folder()
                receipt = _write_parts(job.parts, folder, own, group.rank)
                rest_file = _write_rest(job, folder, rest) if group.rank == 0 else None
            receipts = group.collect(receipt)
            with group.together():
                if draft and rest_file:
                    _require_visible([file for file, _ in receipts], draft)
                    contents = _assemble(job, rest_file, receipts)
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
                    location.publish(folder, target)


def _begin(target: Location, claims: contextlib.ExitStack) -> atomic.Draft:
    """Returns the draft of the manifest. What is not needed any more goes when `claims` closes."""
    target.refresh()
    target.require_bucket()
    folder = target
    in_place = folders.writes_in_place(target)
    (target if in_place else target.parent).make_folder()
    leftovers.clear_around(target)
    if not in_place:
        folder = claims.enter_context(atomic.claiming(target)).spare
        folder.make_folder()
    elif target.parent.path:
        # After a kill this tells saves to other names to look inside. The parent may be read-only.
        with contextlib.suppress(OSError):
            claims.enter_context(atomic.claiming(target))
    claims.callback(leftovers.clear_inside, target)
    return claims.enter_context(atomic.claiming(folder / folders.MANIFEST))


def _write_parts(
    parts: list[_Part], folder: Location, name: str, rank: int
) -> tuple[File, list[tuple[str, Piece]]]:
    entries = [
        safetensors.Entry(p.name, p.source.dtype, [p.stop - p.start], p.values) for p in parts
    ]
    with (folder / name).create() as file:
        written = safetensors.write(entries, file)
    folder.sync_folder()
    pieces = [
        (p.key, Piece(p.start, p.stop - p.start, rank, *written.entries[p.name])) for p in parts
    ]
    return File(name, written.size, written.header_size, written.header_crc32), pieces


def _write_rest(job: Job, folder: Location, name: str) -> File:
    with (folder / name).create() as file:
        if (crc32 := job.rest_crc32) is None:
            crc32 = sealed.write(job.rest, file)
        else:
            file.write(job.rest)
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


def _assemble(job: Job, rest: File, receipts: list[Any]) -> bytes:
    tensors = {key: dataclasses.replace(stored, pieces=[]) for key, stored in job.tensors.items()}
    for _, pieces in receipts:
        for key, piece in pieces:
            tensors[key].pieces.append(piece)
    for key, stored in tensors.items():
        runs = ((piece.start, piece.count) for piece in stored.pieces)
        single.require_covered(repr(key), math.prod(stored.shape), runs)
    return Manifest(rest, [file for file, _ in receipts], tensors).to_bytes()
