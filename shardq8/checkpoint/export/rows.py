"""Brings stage 3's weights to rank 0 through two small buffers: one fills while one is written."""

import weakref
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardq8._on_disk import OnDisk
from shardq8.checkpoint.export.model_files import Converted
from shardq8.checkpoint.format import model_folder, safetensors
from shardq8.checkpoint.format.model_folder import Weight
from shardq8.comm.group import Group, Pending
from shardq8.optim.placement import dtensor


class _Chunk(NamedTuple):
    name: str
    start: int
    stop: int


class _Move(NamedTuple):
    """The bytes of a chunk that one rank holds."""

    chunk: _Chunk
    in_rows: int
    in_chunk: int
    size: int


class _Batch(NamedTuple):
    """Consecutive chunks that travel together, each with its place in one of rank 0's buffers."""

    places: dict[_Chunk, Tensor]
    arriving: list[Pending]

    def wait(self) -> None:
        for each in self.arriving:
            each.wait()


@dataclass(eq=False)
class _ShardedWeight(OnDisk):
    """Stands on rank 0 for a stage 3 weight. What it returns is valid until the next read."""

    supply: "RowSupply"
    name: str
    dtype: torch.dtype
    shape: torch.Size

    def read(self, start: int, stop: int) -> Tensor:
        return self.supply.fetch(_Chunk(self.name, start, stop)).view(self.dtype)


class RowSupply:
    """Rank 0 calls `expect`, reads its `weights` and calls `dismiss`. The others call `serve`."""

    def __init__(self, state: Mapping[str, Any], group: Group) -> None:
        self._group = group
        self._sharded = {name: each for name, each in state.items() if dtensor.is_stage_3(each)}
        self.weights: dict[str, Weight] = dict(state)
        """The state dict, with a stand-in for each sharded weight. Tied ones share theirs."""
        stand_ins: dict[object, _ShardedWeight] = {}
        for name, each in self._sharded.items():
            key = safetensors.identity(dtensor.local(each)), each.shape
            # In a cycle, the buffers would outlive the save.
            stand_in = _ShardedWeight(weakref.proxy(self), name, each.dtype, each.shape)
            self.weights[name] = stand_ins.setdefault(key, stand_in)
        total = sum(model_folder.size_of(self.weights[name]) + 8 for name in self._sharded)
        size = min(total, model_folder.CHUNK_BYTES)
        on_host = 0 if group.rank else size
        self._buffers = list(
            torch.empty(2, on_host + -on_host % 8, dtype=torch.uint8, device="cpu")
        )
        on_device = 0 if group.device.type == "cpu" else size + 8
        self._packed = torch.empty(on_device, dtype=torch.uint8, device=group.device)
        self._expected: list[_Chunk] = []
        self._numbers: dict[_Chunk, int] = {}
        self._current = self._next = _Batch({}, [])

    def require_alike(self) -> None:
        """Raises on every rank if one lacks a weight that rank 0 will ask for."""
        outline = {name: (each.dtype, each.shape) for name, each in self._sharded.items()}
        first = self._group.rank_zeros(outline)
        with self._group.together():
            if differing := [name for name in first if outline.get(name) != first[name]]:
                raise RuntimeError(
                    f"Ranks 0 and {self._group.rank} differ in the weight {differing[0]!r}. Save "
                    "the same model, or the same state_dict, on every rank."
                )

    def expect(self, weights: Iterable[Weight]) -> None:
        """Takes the order of the reads to come, so that small weights can travel together."""
        inputs = (each.inputs if isinstance(each, Converted) else [each] for each in weights)
        sharded = (w for each in inputs for w in each if isinstance(w, _ShardedWeight))
        self._expected = [
            _Chunk(weight.name, *elements)
            for weight in dict.fromkeys(sharded)
            for elements in model_folder.chunk_ranges(weight)
        ]
        self._numbers = {chunk: number for number, chunk in enumerate(self._expected)}

    def fetch(self, wanted: _Chunk) -> Tensor:
        if wanted not in self._current.places:
            if wanted not in self._next.places:
                self._ask_from(self._numbers[wanted])
            self._current = self._next
            self._ask_from(self._numbers[next(reversed(self._current.places))] + 1)
        return self._current.places[wanted]

    def _ask_from(self, first: int) -> None:
        """Lets the last batch arrive, and starts the next one into the other buffer."""
        self._next.wait()
        self._buffers.reverse()
        buffer, places, filled = self._buffers[0], {}, 0
        for number in range(first, len(self._expected)):
            name, start, stop = chunk = self._expected[number]
            size = (stop - start) * self.weights[name].dtype.itemsize
            if filled + size > len(buffer):
                break
            places[chunk] = buffer[filled : filled + size]
            filled += size + -size % 8
        chunks = self._group.rank_zeros(list(places)) if places else []
        self._next = _Batch(places, self._transfer(chunks, places))

    def dismiss(self) -> None:
        self._next.wait()
        self._group.rank_zeros([])

    def serve(self) -> None:
        while chunks := self._group.rank_zeros(None):
            for each in self._transfer(chunks, {}):
                each.wait()

    def _transfer(self, chunks: Sequence[_Chunk], places: Mapping[_Chunk, Tensor]) -> list[Pending]:
        group, under_way = self._group, []
        for holder, moves in sorted(self._moves(chunks).items(), reverse=True):
            sent = [self._own_bytes(move) for move in moves if group.rank == holder]
            targets = [places[m.chunk].narrow(0, m.in_chunk, m.size) for m in moves if places]
            if holder == 0:
                _copy(targets, sent)
            elif group.device.type == "cpu":
                sends = [(each.cpu(), 0) for each in sent]
                under_way.append(group.exchange(sends, [(each, holder) for each in targets]))
            else:  # NCCL would keep memory for good for a direct connection to each rank
                sizes = [move.size for move in moves]
                packed = self._packed[: sum(sizes)]
                _copy(packed.split(sizes), sent)
                group.broadcast(packed, holder)
                _copy(targets, packed.split(sizes))
        return under_way

    def _moves(self, chunks: Sequence[_Chunk]) -> dict[int, list[_Move]]:
        """Sorts the chunks' bytes by their holder. Under `shard_size` that is in rank 0's group."""
        moves = defaultdict(list)
        for chunk in chunks:
            weight = self._sharded[chunk.name]
            rows, size = weight.shape[0], weight.dtype.itemsize
            held = -(-rows // weight.device_mesh.size(-1)) * (weight.numel() // rows) * size
            start, stop = chunk.start * size, chunk.stop * size
            for holder in range(start // held, -(-stop // held)):
                begin, end = max(start, holder * held), min(stop, (holder + 1) * held)
                moves[holder].append(_Move(chunk, begin % held, begin - start, end - begin))
        return moves

    def _own_bytes(self, move: _Move) -> Tensor:
        rows = dtensor.local(self._sharded[move.chunk.name]).detach()
        return rows.reshape(-1).view(torch.uint8).narrow(0, move.in_rows, move.size)


def _copy(targets: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    """Does nothing on a rank that has only one of the two."""
    for target, each in zip(targets, values, strict=False):
        target.copy_(each)
