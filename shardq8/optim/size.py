from collections import Counter
from dataclasses import dataclass

from torch import Tensor
from torch.optim import Optimizer

from shardq8.codecs import CORRECTION
from shardq8.optim.base import Optimizer8bit
from shardq8.optim.core import core_of
from shardq8.placement import dtensor
from shardq8.state.param_state import codec_of


@dataclass(frozen=True)
class StateSize:
    """Bytes of optimizer state on this rank."""

    codes: int = 0
    """With the correction bits of `master_weights`."""
    scales: int = 0
    fp32: int = 0
    """State that is not quantized."""
    steps: int = 0
    fp32_bytes: int = 0
    """What unsharded fp32 state for the same parameters would take, on every rank."""

    @property
    def bytes(self) -> int:
        return self.codes + self.scales + self.fp32 + self.steps


def state_size(optimizer: Optimizer) -> StateSize:
    """Measures the storage of an optimizer's state, which exists from the first step on."""
    if isinstance(inner := getattr(optimizer, "optimizer", None), Optimizer8bit):
        optimizer = inner  # as Accelerate and DeepSpeed wrap it
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"state_size takes an optimizer, not {type(optimizer).__name__}.")
    sizes: Counter[str] = Counter()
    # Between steps, ZeRO-3 keeps its partitions in no group.
    groups = dict.fromkeys(optimizer.state, optimizer.param_groups[0])
    groups |= {param: group for group in optimizer.param_groups for param in group["params"]}
    for param, group in groups.items():
        state = {k: v for k, v in optimizer.state.get(param, {}).items() if isinstance(v, Tensor)}
        kinds = {"step": "steps"}
        if isinstance(optimizer, Optimizer8bit) and state:
            rule = core_of(optimizer).family.rule(optimizer.defaults | group)
            if codec := codec_of(rule, state):
                kinds |= {field.name: field.kind for field in codec.fields(rule)}
            sizes["fp32_bytes"] += (
                4 * (len(rule.slots) + (CORRECTION.name in state)) * param.numel()
            )
        else:
            whole = [values for name, values in state.items() if name != "step"]
            sizes["fp32_bytes"] += sum(4 * v.numel() for v in whole if v.shape == param.shape)
        for name, values in state.items():
            kind = kinds.get(name, "fp32" if values.is_floating_point() else "codes")
            sizes[kind] += dtensor.local(values).untyped_storage().nbytes()
    return StateSize(**sizes)
