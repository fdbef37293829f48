"""Reads the state that torch.optim, bitsandbytes and torchao save."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardq8._on_disk import OnDisk
from shardq8.codecs import CODECS, FP32
from shardq8.codecs.dynamic import code_book
from shardq8.errors import CheckpointError
from shardq8.optim.interop import bitsandbytes, torchao
from shardq8.optim.placement import dtensor
from shardq8.optim.shard import Shard
from shardq8.optim.state import schema
from shardq8.optim.state.param_state import others_in
from shardq8.optim.state.saved import Saved, read
from shardq8.rules import Rule, Slot
from shardq8.rules.ademamix import Ademamix

_BLOCK_SIZES = (256, 2048, 4096, 1024, 512, 128, 64)
SCALARS = ("mu_product",)
"""torch saves these, and our rules work them out from the step count."""
_OF_ANY_RULE = {"exp_avg", "exp_avg_sq", "exp_avg_slow", "exp_inf", "max_exp_avg_sq", "sum"}
_OF_ANY_RULE |= {"grad_avg", "square_avg", "acc_delta", *SCALARS}


class _Quantized(NamedTuple):
    codes: Tensor
    scales: Tensor
    book: Tensor
    block: int
    skew: int = 0
    """So many codes of the first block belong to another rank."""

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    def narrowed(self, start: int, stop: int) -> "_Quantized":
        codes, scales = read(self.codes, slice(start, stop)), self.scales[start // self.block :]
        return self._replace(codes=codes, scales=scales, skew=start % self.block)

    def is_dynamic(self, slot: Slot) -> bool:
        # The libraries build the same table in another order of rounding.
        ours, theirs = code_book(slot.signed), self.book.cpu()
        same_book = len(theirs) == len(ours) and torch.allclose(theirs, ours, rtol=1e-6, atol=0)
        return same_book and self.block == CODECS["dynamic"].block and not self.skew

    def decode(self, start: int, stop: int) -> Tensor:
        blocks = (torch.arange(start, stop, device=self.codes.device) + self.skew) // self.block
        return self.book[read(self.codes, slice(start, stop)).int()] * self.scales[blocks]


@dataclass
class _OtherFormat(Saved):
    slots: Sequence[Tensor | _Quantized] = ()

    def decode(self, start: int, stop: int) -> list[Tensor]:
        start, stop = start - self.first, stop - self.first
        state = [
            read(slot, slice(start, stop)).float()
            if isinstance(slot, Tensor)
            else slot.decode(start, stop)
            for slot in self.slots
        ]
        return list(self.rule.from_torch(state))


def read_entry(entry: Mapping[str, Any], shard: Shard, from_bitsandbytes: bool) -> Saved:
    """Takes this rank's shard of the state that another library saved for a parameter."""
    rule, param, first = shard.rule, shard.param, 0
    is_local = dtensor.is_dtensor(param) and any(map(dtensor.is_dtensor, entry.values()))
    if is_local:
        entry = {name: _local(values, param) for name, values in entry.items()}
    found = (_bitsandbytes_slots if from_bitsandbytes else _named_slots)(entry, rule)
    for values in found:
        shape = (shard.placement.local(param) if is_local else param).shape
        schema.check_shape(values.shape, tuple(shape))
    if dtensor.is_dtensor(param) and not is_local:
        slots = [_of_dtensor(values, shard) for values in found]
    else:
        first, stop = shard.placement.start, shard.placement.stop
        if not any(isinstance(values, OnDisk) for values in found):
            first, stop = 0, shape.numel() if found else 0
        slots = [_narrowed(values, first, stop) for values in found]
    # Without a second moment there is no bias to correct, and others keep no count.
    step = schema.read_step(entry.get("step", 1 if all(s.signed for s in rule.slots) else None))
    if rule.torch_names != [slot.name for slot in rule.slots]:
        return _OtherFormat(rule, None, {}, step, first, slots=slots)

    plain: dict[str, Tensor] = {}
    dynamic: dict[str, Tensor] = {}
    for slot, values in zip(rule.slots, slots, strict=True):
        if isinstance(values, Tensor):
            plain[slot.name] = values
        elif values.is_dynamic(slot):
            codes, scales = CODECS["dynamic"].slot_fields(slot)
            dynamic |= {codes.name: values.codes, scales.name: values.scales}
    if len(plain) == len(slots):
        return Saved(rule, FP32, plain, step, first)
    if len(dynamic) == 2 * len(slots):
        return Saved(rule, CODECS["dynamic"], dynamic, step, first)
    return _OtherFormat(rule, None, {}, step, first, slots=slots)


def _local(values: Any, param: Tensor) -> Any:
    if not dtensor.is_dtensor(values):
        return values
    schema.check_shape(values.shape, tuple(param.shape))
    return dtensor.part_for(param, values)


def _narrowed(values: Any, start: int, stop: int) -> Tensor | _Quantized:
    """Reads what is on disk in one request, and copies nothing that is needed whole."""
    if not isinstance(values, OnDisk) and stop - start == values.shape.numel():
        return values
    if isinstance(values, _Quantized):
        return values.narrowed(start, stop)
    return read(values, slice(start, stop))


def _of_dtensor(values: Any, shard: Shard) -> Tensor | _Quantized:
    """At stage 3 a rank's elements are one range. Other shards are cut from the whole."""
    param, count = shard.param, shard.placement.stop
    if dtensor.is_stage_3(param):
        start = shard.placement.origin(param) if count else 0
        return _narrowed(values, start, start + count)
    whole = _narrowed(values, 0, param.numel())
    if isinstance(whole, _Quantized):
        whole = whole.decode(0, param.numel())
    return dtensor.part_for(param, whole)


def others(entry: Mapping[str, Any], rule: Rule) -> dict[str, Any]:
    """Returns what no rule saved, such as Lookahead's slow weights."""
    return {
        key: value.whole() if isinstance(value, OnDisk) else value
        for key, value in others_in(rule, entry).items()
        if key not in {"name", *_OF_ANY_RULE}  # a hook may have added a name
    }


def _named_slots(entry: Mapping[str, Any], rule: Rule) -> list[Any]:
    """Finds the moments under torch.optim's names, where torchao puts tensor subclasses."""
    slots: list[Any] = []
    for name in rule.torch_names:
        values: Any = entry.get(name)
        if not isinstance(values, Tensor | OnDisk):
            raise _another_rule(name, entry)
        if type(values).__name__ == "OptimState8bit":
            slots.append(_quantized(*(vars(values).get(key) for key in ("codes", "scale", "qmap"))))
        elif isinstance(values, Tensor) and type(values).__name__ in torchao.UNPACKERS:
            slots.append(_Quantized(*torchao.unpacked(values)))
        elif (
            type(values) is Tensor or isinstance(values, OnDisk)
        ) and values.dtype.is_floating_point:
            slots.append(values)
        else:
            raise CheckpointError(f"{name} is a {type(values).__name__} of {values.dtype}")
    known = {*rule.torch_names, *rule.torch_scalars(rule.example, 1)}
    if extra := [key for key in entry if key in _OF_ANY_RULE - known and entry[key] is not None]:
        raise CheckpointError(f"it also holds {extra}: another rule saved it")
    return slots


def _bitsandbytes_slots(entry: Mapping[str, Any], rule: Rule) -> list[Any]:
    entry = {key: each.whole() if isinstance(each, OnDisk) else each for key, each in entry.items()}
    entry = {**entry, **entry.get(bitsandbytes.NESTED, {})}
    if isinstance(rule, Ademamix):  # its first state holds both first moments
        for name in {"state1", "absmax1"} & entry.keys():
            if not isinstance(entry[name], Tensor) or entry[name].shape[:1] != (2,):
                raise _another_rule("slow average", entry)
            entry[name], entry[name.replace("1", "3")] = entry[name]
        entry["qmap3"] = entry.get("qmap1")
    if f"state{len(rule.slots) + 1}" in entry:
        raise CheckpointError("it holds more moments than this rule has: another rule saved it")
    slots: list[Tensor | _Quantized] = []
    for number in range(1, len(rule.slots) + 1):
        values = entry.get(f"state{number}")
        if not isinstance(values, Tensor):
            raise _another_rule(f"state{number}", entry)
        if values.is_floating_point():
            slots.append(values)
        else:
            slots.append(
                _quantized(values, entry.get(f"absmax{number}"), entry.get(f"qmap{number}"))
            )
    return slots


def _quantized(codes: object, scales: object, book: object) -> _Quantized:
    if not (isinstance(codes, Tensor) and isinstance(scales, Tensor) and isinstance(book, Tensor)):
        raise CheckpointError("8-bit state needs codes, block-wise scales and a code book")
    if codes.dtype != torch.uint8 or book.shape != (256,):
        raise CheckpointError("8-bit state needs uint8 codes and a code book of 256 values")
    for block in _BLOCK_SIZES:
        if -(-codes.numel() // block) == scales.numel():
            return _Quantized(codes, scales.float().reshape(-1), book.float(), block)
    raise CheckpointError(f"no block size gives {scales.numel()} scales for {codes.numel()} codes")


def _another_rule(missing: str, entry: Mapping[str, Any]) -> CheckpointError:
    return CheckpointError(f"it holds {list(entry)} but no {missing}: another rule saved it")
