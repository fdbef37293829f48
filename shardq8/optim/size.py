from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor
from torch.optim import Optimizer

from shardq8.codecs import CORRECTION
from shardq8.optim.optimizer import Optimizer8bit
from shardq8.optim.placement import dtensor
from shardq8.optim.shard_set import shard_set_of
from shardq8.optim.state.param_state import codec_of, others_in, stored_in
from shardq8.optim.wrapping import with_inner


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
    if not (optimizers := with_inner(optimizer)):
        raise TypeError(f"state_size takes an optimizer, not {type(optimizer).__name__}.")
    sizes: Counter[str] = Counter()
    # A wrapper may share the state of the optimizer inside it, which then speaks for it.
    for each in {id(each.state): each for each in optimizers if hasattr(each, "state")}.values():
        _count(each, sizes)
    return StateSize(**sizes)


def _count(optimizer: Optimizer, sizes: Counter[str]) -> None:
    groups = {param: group for group in optimizer.param_groups for param in group["params"]}
    for param, held in optimizer.state.items():
        state = others = stored_in(held) if isinstance(held, dict) else {"": held}
        kinds = {"step": "steps"}
        if isinstance(optimizer, Optimizer8bit) and state:
            # Between steps, ZeRO-3 keeps its partitions in no group.
            group = optimizer.defaults | groups.get(param, optimizer.param_groups[0])
            rule = shard_set_of(optimizer).family.rule(group)
            others = others_in(rule, state)
            if codec := codec_of(rule, held):
                kinds |= {field.name: field.kind for field in codec.fields(rule)}
                count = len(rule.slots) + (CORRECTION.name in state)
                sizes["fp32_bytes"] += 4 * count * param.numel()
        for name, value in state.items():
            for values in _tensors(value):
                kind = kinds.get(name, "fp32" if values.is_floating_point() else "codes")
                sizes[kind] += dtensor.local(values).untyped_storage().nbytes()
                is_whole = values.shape == getattr(param, "shape", None)
                is_moment = is_whole or (kind == "fp32" and values.dim() > 0)
                if name in others and name != "step" and is_moment:
                    sizes["fp32_bytes"] += 4 * values.numel()


def _tensors(value: object) -> Iterator[Tensor]:
    """LBFGS keeps lists of them, and Shampoo dicts."""
    if isinstance(value, Tensor):
        yield value.to_dense() if value.is_sparse else value
    elif isinstance(value, list | tuple | dict):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _tensors(each)
