"""8-bit state for a Trainer in its FSDP2 or DeepSpeed mode, where that engine does the sharding."""

from typing import Any

from accelerate import Accelerator
from accelerate.optimizer import AcceleratedOptimizer
from torch import Tensor, nn
from torch.optim import Optimizer

from shardq8.config import Config
from shardq8.optim.convert import convert_with, select_all
from shardq8.optim.shard_set import shard_set_of


class EngineAccelerator(Accelerator):  # type: ignore[misc]
    """It converts here, since a Trainer's subclass may build its optimizer in any way."""

    shardq8: Config

    def prepare(self, *args: Any, **kwargs: Any) -> Any:
        deepspeed = self.state.deepspeed_plugin
        models = [each for each in args if isinstance(each, nn.Module)]
        for each in args if models else ():
            if isinstance(each, Optimizer) and not isinstance(each, AcceleratedOptimizer):
                _convert(each, models[0], self.shardq8, flattens=deepspeed is not None)
        if deepspeed is not None:  # or offloading would put DeepSpeed's Adam in our place
            deepspeed.deepspeed_config["zero_force_ds_cpu_optimizer"] = False
        return super().prepare(*args, **kwargs)


def _convert(optimizer: Any, model: nn.Module, config: Config, flattens: bool) -> None:
    """Both engines replace the parameters, so only a param group can ask for fp32 state.

    Args:
        flattens: Whether the engine joins each group's parameters, which hides the small ones.
    """
    chosen = select_all(model, config.fp32_state)
    chosen |= shard_set_of(
        convert_with(optimizer, config.optimizer_options, set(), set())
    ).fp32_params

    def keeps_fp32(param: Tensor, group: dict[str, Any]) -> bool:
        size = getattr(param, "ds_numel", param.numel())  # deepspeed.zero.Init leaves it empty
        return param in chosen or (flattens and size < group["min_8bit_size"])

    groups = []
    for group in optimizer.param_groups:
        flags = [keeps_fp32(param, group) for param in group["params"]]
        for flag in sorted(set(flags)) or [False]:
            part = group | {"codec": "fp32"} if flag else dict(group)
            for key in group.keys() & {"params", "param_names"}:
                part[key] = [
                    each for each, its in zip(group[key], flags, strict=True) if its == flag
                ]
            groups.append(part)
    optimizer.param_groups[:] = groups
    convert_with(optimizer, {}, set(), set())  # so that it forgets what the old groups held
