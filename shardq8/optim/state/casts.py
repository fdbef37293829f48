"""Undoes casts of our saved state: a user's, to halve a file, or those of torch.optim's loader."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from shardq8.codecs import CODECS, FP32, Field, codecs_for
from shardq8.errors import CheckpointError
from shardq8.optim.placement import dtensor
from shardq8.optim.state.saved import Deferred, fields_in, read
from shardq8.rules import Rule

_CONVERT_FIRST = "Call shardq8.convert(optimizer) before optimizer.load_state_dict"


def holds(container: torch.dtype, dtype: torch.dtype) -> bool:
    """Says whether every value of `dtype` survives a cast to `container`."""
    if container == dtype or not container.is_floating_point:
        return container == dtype
    if dtype.is_floating_point:
        outer, inner = torch.finfo(container), torch.finfo(dtype)
        return outer.eps <= inner.eps and outer.tiny <= inner.tiny
    return torch.iinfo(dtype).max <= 2 / torch.finfo(container).eps


def cast_back(values: Tensor | Deferred, field: Field) -> Tensor:
    """Restores a field's dtype. Floats may have been rounded, but integers must be intact."""
    if not isinstance(values, Tensor):
        values = read(values, slice(0, values.numel()))
    if field.dtype.is_floating_point and values.is_floating_point():
        return values.to(field.dtype)
    if holds(values.dtype, field.dtype) and not dtensor.is_dtensor(values):
        restored = values.to(field.dtype)
        if torch.equal(restored.to(values.dtype), values):
            return restored
    raise CheckpointError(
        f"{field.name} should be {field.dtype}, and cannot be recovered from {values.dtype}. Load "
        "a copy in which the integer tensors were not cast"
    )


def went_through_torch(entry: Mapping[str, Any]) -> bool:
    """Says whether torch.optim loaded this entry: it turns strings into a generator's repr."""
    return str(entry.get("codec")).startswith("<generator object")


def as_before_torch(
    entry: Mapping[str, Any], rule: Rule, preferred: str, count: int
) -> dict[str, Any]:
    """Finds the codec again from the tensors. Refuses an entry of which any bit was lost."""
    for codec in (FP32, CODECS.get(preferred, FP32), *codecs_for(rule)):
        fields = fields_in(entry, codec, rule)
        tensors = [entry.get(field.name) for field in fields]
        # The state of DTensors is not flat, and its record of the shards went with the strings.
        if all(
            type(values) is Tensor and values.shape == (field.length(count),)
            for field, values in zip(fields, tensors, strict=True)
        ):
            break
    else:
        raise CheckpointError(
            "it is shardq8's, and torch.optim's load_state_dict has erased the record of its "
            f"format. {_CONVERT_FIRST}"
        )
    for field in fields:
        if not holds(dtype := entry[field.name].dtype, field.dtype):
            raise CheckpointError(
                f"it is shardq8's, and torch.optim's load_state_dict has rounded {field.name} to "
                f"{dtype}. {_CONVERT_FIRST}"
            )
    return {**entry, "codec": codec.name}
