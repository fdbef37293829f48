"""Finds, at set-up, ranks that would otherwise hang or drift apart later."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from shardq8.comm.group import Group
from shardq8.config import Config
from shardq8.optim.optimizer import Optimizer8bit
from shardq8.optim.shard_set import shard_set_of

_PER_RANK = ("device_ids", "output_device", "params", "param_names", "fp32_state")


def require_same(facts: Iterable[str], group: Group) -> None:
    if group.size == 1:
        return
    own = list(facts)
    first = group.rank_zeros(own)
    with group.together():
        for theirs, ours in itertools.zip_longest(first, own, fillvalue="nothing more"):
            if theirs != ours:
                raise ValueError(
                    f"The ranks disagree. Rank 0 has {theirs}, where rank {group.rank} has {ours}."
                )


def model_facts(module: nn.Module, config: Config) -> Iterator[str]:
    yield from _settings({**vars(config), **config.ddp_options}, "")
    for name, param in module.named_parameters():
        frozen = "" if param.requires_grad else "frozen "
        yield f"{frozen}parameter {name!r} of shape {list(param.shape)} and {param.dtype}"
    if config.shares_buffers:
        for name, buffer in module.named_buffers():
            yield f"buffer {name!r} of shape {list(buffer.shape)} and {buffer.dtype}"


def optimizer_facts(optimizer: Optimizer, module: nn.Module) -> Iterator[str]:
    names: dict[Tensor, str] = {param: name for name, param in module.named_parameters()}
    if not isinstance(optimizer, Optimizer8bit):
        yield f"an unconverted {type(optimizer).__name__}"
        held = [param for group in optimizer.param_groups for param in group["params"]]
        yield from (f"{names[param]!r} in that optimizer" for param in held if param in names)
        return
    yield f"an optimizer with the rule {shard_set_of(optimizer).family.name!r}"
    codecs = shard_set_of(optimizer).codecs()
    for number, group in enumerate(optimizer.param_groups):
        yield from _settings(group, f" in param group {number}")
        for param in group["params"]:
            yield f"{names.get(param)!r} with {codecs[param].name} state in param group {number}"


def _settings(settings: Mapping[str, Any], where: str) -> Iterator[str]:
    for key in sorted(settings.keys() - _PER_RANK, key=str):
        value = settings[key].tolist() if isinstance(settings[key], Tensor) else settings[key]
        parts = value if isinstance(value, list | tuple) else [value]
        # The text of other objects may hold an address or a device.
        if all(isinstance(part, str | int | float | None) for part in parts):
            yield f"{key}={value!r}{where}"
