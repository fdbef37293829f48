"""The options of `shard` and of the strategies that say how a job is divided."""

import inspect
import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from torch.nn.parallel import DistributedDataParallel

from shardq8._plain import plain
from shardq8.comm import connections
from shardq8.optim.convert import as_selectors

_STAGE_3_OPTIONS = {
    "broadcast_buffers",
    "device_ids",
    "find_unused_parameters",
    "forward_sync_buffers",
    "gradient_as_bucket_view",
    "output_device",
}
# Stage 2 always finds unused parameters, and has no use for the hints.
_STAGE_2_OPTIONS = {*_STAGE_3_OPTIONS, "bucket_cap_mb", "static_graph"}


@dataclass(frozen=True)
class Settings:
    stage: int = 1
    step_in_backward: bool = False
    clip_value: float | None = None
    compress: bool = False
    shard_size: int | None = None
    blocks: Any = None
    """Module types and name patterns, as a tuple once it is checked."""

    def __post_init__(self) -> None:
        for field in fields(self):
            object.__setattr__(self, field.name, plain(getattr(self, field.name)))
        if type(self.stage) is not int or self.stage not in (1, 2, 3):
            raise ValueError(f"stage must be 1, 2 or 3, not {self.stage!r}.")
        if self.blocks is not None:
            object.__setattr__(self, "blocks", as_selectors(self.blocks, "blocks"))
            if self.stage != 3:
                raise ValueError(f"blocks needs stage=3, and this is stage {self.stage}.")
        for name in ("step_in_backward", "compress"):
            if not isinstance(value := getattr(self, name), bool):
                raise ValueError(f"{name} must be True or False, not {value!r}.")
            if value and self.stage != 2:
                raise ValueError(f"{name}=True needs stage=2, and this is stage {self.stage}.")
        size = self.shard_size
        if size is not None and (type(size) is not int or size < 1):
            raise ValueError(f"shard_size must be a positive integer, not {size!r}.")
        if size is not None:
            connections.order_launches()  # here, since it must come before the first collective
        if (bound := self.clip_value) is not None:
            if type(bound) not in (int, float) or not 0 < bound < math.inf:
                raise ValueError(f"clip_value must be a positive number, not {bound!r}.")
            if not self.step_in_backward:
                raise ValueError(
                    "clip_value is for step_in_backward=True. Without that, call "
                    "torch.nn.utils.clip_grad_value_ before the step."
                )

    def check_ddp_options(self, options: Mapping[str, Any]) -> None:
        known = inspect.signature(DistributedDataParallel).parameters
        for name, value in options.items():
            if name not in known:
                raise TypeError(
                    f"Neither shardq8 nor DistributedDataParallel has the option {name!r}."
                )
            if value == known[name].default:  # LightningCLI passes every default
                continue
            if self.stage == 2 and name not in _STAGE_2_OPTIONS:
                raise ValueError(f"Stage 2 does not use DDP and has no {name!r}. Use stage=1.")
            if self.stage == 3 and name not in _STAGE_3_OPTIONS:
                raise ValueError(
                    f"Stage 3 uses FSDP2 and has no {name!r}. Leave it out, or use a lower stage."
                )
            if name in ("process_group", "device_mesh"):
                raise ValueError(
                    f"{name} cannot be set here. Use shardq8.shard(process_group=...)."
                )
            if name == "skip_all_reduce_unused_params" and self.shard_size:
                raise ValueError(f"shard_size cannot work with {name}. Leave one of them out.")
        size = options.get("bucket_cap_mb")
        if size is not None and not (isinstance(size, int | float) and size > 0):
            raise ValueError(f"bucket_cap_mb must be a positive number, not {size!r}.")
