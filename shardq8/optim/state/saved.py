"""One parameter's state as it was saved, and how it is restored into any codec and shard."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor

from shardq8 import _rowmajor
from shardq8.codecs import CORRECTION, Codec, Field
from shardq8.rules import Rule

# Bounds the fp32 temporaries. It is a multiple of every codec's block.
_CHUNK = 1 << 18


def fields_in(state: Mapping[str, object], codec: Codec, rule: Rule) -> list[Field]:
    return [*codec.fields(rule), *[CORRECTION] * (CORRECTION.name in state)]


@dataclass(frozen=True)
class TensorShard:
    """Stands in for a flat tensor of which this process holds `values`, from `start` on."""

    values: Tensor
    start: int
    total: int
    shape: tuple[int, ...] | None = None
    """The whole tensor's shape, if it is a weight. Optimizer state is saved flat."""

    def divided(self, replica: int, replicas: int) -> "TensorShard":
        """Returns the fraction that one of several ranks with this same shard is to save."""
        start, stop = (len(self.values) * (replica + end) // replicas for end in (0, 1))
        return replace(self, values=self.values[start:stop], start=self.start + start)


def is_shard(node: object) -> bool:
    return isinstance(node, TensorShard)


@dataclass(frozen=True)
class CodecRecord:
    """Stands in for an entry's `codec`, of which this rank knows only its own extra scales."""

    name: str
    cuts: list[list[int]]
    more: dict[str, list[Any]]

    def joined(self, everyones: Sequence[Mapping[str, list[Any]]]) -> str:
        more = {name: [x for each in everyones for x in each[name]] for name in self.more}
        return f"{self.name} {json.dumps({'cuts': self.cuts, 'more': more})}"


@runtime_checkable
class Deferred(Protocol):
    """A flat tensor that is still on disk."""

    @property
    def dtype(self) -> torch.dtype: ...

    def numel(self) -> int: ...

    def read(self, start: int, stop: int) -> Tensor: ...


def read(values: Tensor | Deferred, entries: slice) -> Tensor:
    if isinstance(values, Tensor):
        return _rowmajor.read(values.detach(), entries.start, entries.stop)
    return values.read(entries.start, entries.stop)


@dataclass
class Saved:
    """State in one of our codecs, for the elements from `first` on."""

    rule: Rule
    codec: Codec | None
    """It is None in a subclass that decodes a format of its own."""
    tensors: Mapping[str, Tensor | Deferred]
    step: int
    first: int = 0
    rounded: bool = False
    """Whether its floats were stored in a narrower type, where second moments can vanish."""

    def decode(self, start: int, stop: int) -> list[Tensor]:
        """Returns fp32 state for a range of elements, which may start anywhere."""
        assert self.codec is not None
        skipped = start % self.codec.block
        begin, end = start - skipped - self.first, stop - self.first
        stored = {
            field.name: read(self.tensors[field.name], field.entries(begin, end)).to(field.dtype)
            for field in self.codec.fields(self.rule)
        }
        device = next(iter(stored.values())).device  # offloaded codes have their scales elsewhere
        stored = {name: values.to(device) for name, values in stored.items()}
        return [values[skipped:] for values in self.codec.decode(self.rule, stored)]

    def restore(
        self, codec: Codec, start: int, stop: int, device: torch.device
    ) -> dict[str, Tensor]:
        """Returns new state for a range, which has the saved bytes if the codec is the same."""
        state = codec.zeros(self.rule, stop - start, device)
        fields = codec.fields(self.rule)
        for begin, end in _rowmajor.spans(start, stop, _CHUNK):
            if codec == self.codec and not self.rounded:
                source = begin - self.first, end - self.first
                chunk = {f.name: read(self.tensors[f.name], f.entries(*source)) for f in fields}
            else:
                chunk = codec.encode(self.rule, self._consistent(begin, end), begin, self.step)
            for field in fields:
                state[field.name][field.entries(begin - start, end - start)] = chunk[field.name]
        return {"step": torch.tensor(self.step, dtype=torch.int64, device=device), **state}

    def recoded_from(self, codec: Codec) -> str | None:
        """Names the form from which `restore` had to re-encode, or is None if it did not."""
        if self.rounded:
            return "rounded floats"
        if self.codec == codec:
            return None
        return self.codec.name if self.codec else "another layout"

    def corrections(self, start: int, stop: int, device: torch.device) -> Tensor:
        """Returns the master weights' corrections for a range, or zeros if none were saved."""
        values = CORRECTION.zeros(stop - start, device)
        if (saved := self.tensors.get(CORRECTION.name)) is not None:
            for begin, end in _rowmajor.spans(start, stop, _CHUNK):
                entries = slice(begin - self.first, end - self.first)
                values[begin - start : end - start] = read(saved, entries)
        return values

    def _consistent(self, start: int, stop: int) -> list[Tensor]:
        return consistent(self.rule, self.decode(start, stop))


def consistent(rule: Rule, state: Sequence[Tensor]) -> list[Tensor]:
    """Zeroes first moments whose second is zero: their ratio would spoil the block's scale."""
    return [
        values if slot.relative_to is None else values.where(state[slot.relative_to] != 0, 0.0)
        for slot, values in zip(rule.slots, state, strict=True)
    ]
