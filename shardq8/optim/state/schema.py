"""Reads a parameter's entry in our state dict, which docs/format.md specifies."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor

from shardq8.codecs import CODECS
from shardq8.errors import CheckpointError
from shardq8.optim.state import casts, resharding
from shardq8.optim.state.saved import Deferred, Saved, fields_in
from shardq8.rules import Rule

FORMAT_VERSION = 1
HEADER = "shardq8"
OTHERS = "others"
# torch.distributed.checkpoint fills in a state dict of ours, and may leave what it does not find.
# This prefix of `codec` shows that it did, in the same way on every rank.
BLANK = "blank "


def check_version(version: object) -> None:
    if type(version) is not int or version < 1:
        raise CheckpointError(f"the format version {version!r} is not valid")
    if version > FORMAT_VERSION:
        raise CheckpointError(
            f"it has format version {version}, and this release reads up to {FORMAT_VERSION}: "
            "upgrade shardq8"
        )


def is_ours(entry: Mapping[str, Any]) -> bool:
    return "codec" in entry


def is_blank(entry: Mapping[str, Any]) -> bool:
    return str(entry.get("codec")).startswith(BLANK)


def read_entry(
    entry: Mapping[str, Any],
    rule: Rule,
    shape: tuple[int, ...],
    count: int,
    sharded: Tensor | None = None,
) -> Saved:
    """Checks an entry, and returns all of its state, or that of this rank's `sharded`."""
    name, _, record = str(entry["codec"]).removeprefix(BLANK).partition(" ")
    codec = CODECS.get(name)
    if codec is None:
        raise CheckpointError(
            f"the codec {entry['codec']!r} is unknown. If a newer shardq8 saved it, upgrade"
        )
    check_shape(entry.get("shape"), shape)
    tensors, rounded = dict(entry), False
    for field in fields_in(entry, codec, rule):
        values = entry.get(field.name)
        if not isinstance(values, Tensor | Deferred):
            raise CheckpointError(f"{field.name} is missing")
        if values.numel() != field.length(count):
            raise CheckpointError(
                f"{field.name} should hold {field.length(count)} values, but holds {values.numel()}"
            )
        if values.dtype != (carrier := resharding.carrier(field) if record else field.dtype):
            if carrier != field.dtype:  # a cast of bits that only look like floats
                raise CheckpointError(f"{field.name} was cast to {values.dtype}, which ruins it")
            tensors[field.name] = casts.cast_back(values, field)
            rounded |= not casts.holds(values.dtype, field.dtype)
    saved = Saved(rule, codec, tensors, read_step(entry.get("step")))
    filled_by_torch = [field.name for field in codec.fields(rule)] == rule.torch_names
    if saved.step and is_blank(entry) and not filled_by_torch:
        raise CheckpointError(
            "it has been trained, yet its moments are blank. torch.distributed.checkpoint leaves "
            "them so when it loads another optimizer's state. Load that state into the optimizer "
            "that saved it, and then call shardq8.convert"
        )
    if record or sharded is not None:
        saved = resharding.narrow(saved, record, shape, sharded)
    return replace(saved, rounded=rounded)


def check_shape(saved: object, live: tuple[int, ...]) -> None:
    if not isinstance(saved, list | tuple) or tuple(saved) != live:
        shown = list(saved) if isinstance(saved, list | tuple) else saved
        raise CheckpointError(f"it was saved with shape {shown}, and now has shape {list(live)}")


def read_step(step: object) -> int:
    if isinstance(step, Tensor) and step.numel() == 1:
        step = step.item()
    if not isinstance(step, int | float) or not 0 <= step < 2**62 or step != int(step):
        raise CheckpointError(f"the step count {step!r} is not valid")
    return int(step)
