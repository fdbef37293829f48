"""8-bit state for a Trainer in its FSDP2 or DeepSpeed mode, which does the sharding itself."""

from typing import Any

from accelerate import Accelerator
from accelerate.optimizer import AcceleratedOptimizer
from torch import Tensor, nn
from torch.optim import Optimizer

from shardq8.config import Config
from shardq8.optim.convert import convert_with, select_all
from shardq8.optim.shard_set import shard_set_of


class ConvertingAccelerator(Accelerator):  # type: ignore[misc]
    """Converts an optimizer when it is prepared, since a Trainer may build it in any way."""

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
    """Converts the optimizer, and moves the parameters that keep fp32 state to groups of their own.

    FSDP2 and DeepSpeed replace the parameters, so only a group can carry that choice. `flattens`
    says that each group's parameters will be joined, which would hide the small ones.
    """
    chosen = select_all(model, config.fp32_state)
    convert_with(optimizer, config.optimizer_options, set(), set())
    chosen |= shard_set_of(optimizer).fp32_params

    def keeps_fp32(param: Tensor, group: dict[str, Any]) -> bool:
        size = getattr(param, "ds_numel", param.numel())  # deepspeed.zero.Init leaves it empty
        return param in chosen or (flattens and size < group["min_8bit_size"])

    groups = []
    for group in optimizer.param_groups:
        flags = [keeps_fp32(param, group) for param in group["params"]]
        for flag in sorted(set(flags)) or [False]:
            subgroup = group | {"codec": "fp32"} if flag else dict(group)
            for key in group.keys() & {"params", "param_names"}:
                subgroup[key] = [
                    each for each, its in zip(group[key], flags, strict=True) if its == flag
                ]
            groups.append(subgroup)
    optimizer.param_groups[:] = groups
    convert_with(optimizer, {}, set(), set())  # so that it forgets what the old groups held
