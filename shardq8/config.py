"""Every option of `shard` and of the strategies, declared once, and which of them combine."""

import dataclasses
import inspect
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeVar

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from shardq8._plain import plain, plain_settings
from shardq8.comm import connections
from shardq8.optim import options
from shardq8.optim.convert import Selector, as_selectors
from shardq8.optim.options import OptimizerOptions, option

_Function = TypeVar("_Function", bound=Callable[..., Any])
Selectors = Iterable[str | type[nn.Module]] | str | type[nn.Module]
_Selected = Sequence[Selector] | None


class _Stage(NamedTuple):
    options: set[str]
    """Ours that work only at some stages."""
    ddp_options: set[str] | None = None
    """DDP's that it takes. None means that it runs DDP itself."""
    instead_of_ddp: str = ""
    shards_weights: bool = False


_FROM_DDP = {
    "broadcast_buffers",
    "device_ids",
    "find_unused_parameters",
    "forward_sync_buffers",
    "gradient_as_bucket_view",
    "output_device",
}
_STAGES = {
    1: _Stage(set()),
    2: _Stage(
        {"step_in_backward", "compress"},
        {*_FROM_DDP, "bucket_cap_mb", "static_graph"},
        "does not use DDP and has no {!r}. Use stage=1.",
    ),
    3: _Stage(
        set(),
        _FROM_DDP,
        "uses FSDP2 and has no {!r}. Leave it out, or use a lower stage.",
        shards_weights=True,
    ),
}


def not_in_backward(what: str, instead: str) -> str:
    return (
        f"{what} needs every gradient before the first weight changes, and step_in_backward=True "
        f"changes weights sooner. {instead}, or leave step_in_backward out."
    )


NO_LOSS_SCALING = not_in_backward("Loss scaling, which float16 relies on,", "Train in bfloat16")
NO_CLIPPING_BY_NORM = not_in_backward(
    "Clipping by the global norm",
    "Clip by value, with clip_value=... or the Trainer's gradient_clip_algorithm='value'",
)
NO_SKIPPING = not_in_backward("skip_nonfinite", "Look at the loss before calling backward")


@dataclass(frozen=True)
class Config:
    """A job's options. Making one checks them, so no invalid one exists."""

    stage: int = option(1, "1 shards the state, 2 the gradients too, and 3 the weights as well.")
    fp32_state: _Selected = option(
        (),
        "Module types and name patterns whose parameters keep fp32 state.",
        accepts=Selectors | None,
    )
    step_in_backward: bool = option(
        False, "At stage 2, steps each bucket during backward, and frees its gradients."
    )
    clip_value: float | None = option(
        None, "With `step_in_backward`, limits each element of the gradients to this size."
    )
    compress: bool = option(False, "At stage 2, sends gradients and updates in 8 bits.")
    shard_size: int | None = option(
        None, "Shards within groups of so many consecutive ranks. By default, over all."
    )
    blocks: _Selected = option(
        None,
        "Module types and name patterns that stage 3 gathers, and `activation_checkpointing` "
        "recomputes, one at a time. By default, the model's repeated layers.",
        accepts=Selectors | None,
    )
    activation_checkpointing: bool = option(
        False, "Keeps only each block's inputs, and runs the block again in backward."
    )
    offload: bool | Literal["all"] | None = option(
        None,
        'True keeps the state in host memory. At stage 3, "all" keeps the weights and gradients '
        "there too, and steps on the CPU.",
    )
    overlap_step: bool = option(
        False, "Lets `step()` return before the new weights are there. Their first use waits."
    )

    optimizer_options: Mapping[str, Any] = field(default_factory=dict)
    """Those of `OptimizerOptions` that were given, and override each optimizer's own."""
    ddp_options: Mapping[str, Any] = field(default_factory=dict)
    guards_embeddings: bool = False
    """Whether embeddings keep fp32 state where they would get the dynamic codec."""

    @classmethod
    def taken_from(cls, keywords: dict[str, Any], **others: Any) -> "Config":
        """Removes our options from an entry point's keywords, and leaves the rest there."""
        own = {f.name: keywords.pop(f.name, f.default) for f in options.options_of(cls)}
        given = {name: plain(keywords.pop(name, None)) for name in options.OPTION_NAMES}
        # With "all" the optimizers see the CPU's parameters, and have nothing left to offload.
        given["offload"] = False if own["offload"] == "all" else plain(own["offload"])
        overrides = {name: value for name, value in given.items() if value is not None}
        return cls(**own | others, optimizer_options=overrides)

    def with_ddp_options(self, ddp_options: Mapping[str, Any]) -> "Config":
        return dataclasses.replace(self, ddp_options=plain_settings(ddp_options, ddp_options))

    @property
    def chosen(self) -> dict[str, Any]:
        """The options above that differ from their defaults."""
        values = {f.name: (getattr(self, f.name), f.default) for f in options.options_of(Config)}
        return {name: value for name, (value, default) in values.items() if value != default}

    @property
    def shards_weights(self) -> bool:
        return _STAGES[self.stage].shards_weights

    @property
    def offloads_all(self) -> bool:
        return self.offload == "all"

    def streams_through(self, device: torch.device) -> bool:
        """Whether weights go from the host to this device for each use. A CPU has them already."""
        return self.offloads_all and device.type != "cpu"

    def keeps_rows(self, is_alone: bool, device: torch.device) -> bool:
        """Whether stage 3 has anything to do, or the model can stay whole on its one device."""
        return self.shards_weights and (not is_alone or self.streams_through(device))

    @property
    def shares_buffers(self) -> bool:
        return self.ddp_options.get("broadcast_buffers") is not False

    @property
    def shares_buffers_each_pass(self) -> bool:
        return self.shares_buffers and self.ddp_options.get("forward_sync_buffers") is not False

    def require_comm_hooks(self) -> None:
        if _STAGES[self.stage].ddp_options is not None:
            raise ValueError(
                f"Stage {self.stage} does not use DDP, so it takes no comm hook. Use stage=1."
            )

    def __post_init__(self) -> None:
        for each in options.options_of(Config):
            value = plain(getattr(self, each.name))
            if each.type == _Selected and value is not None:
                value = as_selectors(value, each.name)
            object.__setattr__(self, each.name, value)
        self._check_values()
        self._check_combinations()
        if self.shard_size is not None or self.compress:
            connections.order_launches()  # here, since it must come before the first collective

    def _check_values(self) -> None:
        if not (self.offload in (None, "all") or isinstance(self.offload, bool)):
            raise ValueError(f'offload must be True, False or "all", not {self.offload!r}.')
        options.check_options(options.DEFAULTS | {"codec": "fp32", **self.optimizer_options})
        if isinstance(self.activation_checkpointing, type | list | tuple | set):  # as FSDP's is
            raise ValueError(
                "activation_checkpointing must be True or False. Pass True, and choose the layers "
                "with blocks=[...]."
            )
        options.check_flags(Config, vars(self))
        if type(self.stage) is not int or self.stage not in _STAGES:
            raise ValueError(f"stage must be 1, 2 or 3, not {self.stage!r}.")
        size = self.shard_size
        if size is not None and (type(size) is not int or size < 1):
            raise ValueError(f"shard_size must be a positive integer, not {size!r}.")
        bound = self.clip_value
        if bound is not None and (type(bound) not in (int, float) or not 0 < bound < math.inf):
            raise ValueError(f"clip_value must be a positive number, not {bound!r}.")
        size = self.ddp_options.get("bucket_cap_mb")
        if size is not None and not (isinstance(size, int | float) and size > 0):
            raise ValueError(f"bucket_cap_mb must be a positive number, not {size!r}.")

    def _check_combinations(self) -> None:
        stage = _STAGES[self.stage]
        for name, value in self.chosen.items():
            needed = [number for number, each in _STAGES.items() if name in each.options]
            if needed and name not in stage.options:
                given = f"{name}=True" if value is True else name
                raise ValueError(
                    f"{given} needs stage={needed[0]}, and this is stage {self.stage}."
                )
        if self.blocks is not None and not (stage.shards_weights or self.activation_checkpointing):
            raise ValueError(
                f"blocks needs stage=3 or activation_checkpointing=True, and this is stage "
                f"{self.stage} without it."
            )
        if self.step_in_backward and self.optimizer_options.get("skip_nonfinite"):
            raise ValueError(NO_SKIPPING)
        if self.offloads_all and not stage.shards_weights:
            raise ValueError(
                f'offload="all" needs stage=3, and this is stage {self.stage}. offload=True moves '
                "the state alone, at any stage."
            )
        if self.clip_value is not None and not self.step_in_backward:
            raise ValueError(
                "clip_value is for step_in_backward=True. Without that, call "
                "torch.nn.utils.clip_grad_value_ before the step."
            )
        known = inspect.signature(DistributedDataParallel).parameters
        for name, value in self.ddp_options.items():
            if name not in known:
                raise TypeError(
                    f"Neither shardq8 nor DistributedDataParallel has the option {name!r}."
                )
            if value == known[name].default:  # LightningCLI passes every default
                continue
            if stage.ddp_options is not None and name not in stage.ddp_options:
                raise ValueError(f"Stage {self.stage} {stage.instead_of_ddp.format(name)}")
            if name in ("process_group", "device_mesh"):
                raise ValueError(
                    f"{name} cannot be set here. Use shardq8.shard(process_group=...)."
                )
            if name == "skip_all_reduce_unused_params" and self.shard_size:
                raise ValueError(f"shard_size cannot work with {name}. Leave one of them out.")


def shows_options(function: _Function) -> _Function:
    """Lists the options that a function takes as **keywords, for `help` and LightningCLI."""
    signature = inspect.signature(function)
    *named, rest = signature.parameters.values()
    overrides = [
        each.replace(default=None, annotation=each.annotation | None)
        for each in options.keywords_for(OptimizerOptions)
    ]
    shown = {each.name: each for each in (*overrides, *options.keywords_for(Config))}.values()
    added = [each for each in shown if each.name not in signature.parameters]
    vars(function)["__signature__"] = signature.replace(parameters=[*named, *added, rest])
    function.__doc__ = options.documented(function.__doc__, OptimizerOptions, Config)
    return function
