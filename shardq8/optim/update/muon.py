"""Muon's step: one kernel for the momentum, torch's Newton-Schulz, and one for the weights."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardq8 import kernels
from shardq8._compat import torch_private
from shardq8.kernels.interface import Controls, Hyper, Kernel, Segment, Variant
from shardq8.optim.placement import dtensor, matrices
from shardq8.optim.placement.lanes import fill_buckets
from shardq8.optim.shard import Shard
from shardq8.optim.state.param_state import for_kernels
from shardq8.optim.update.plan import States, Step

MEASURING = Hyper(0.0, (0.0, 0.0))
"""For the plan's own kernel, which only looks for gradients that are not finite."""
# Bounds the bf16 directions that are held at once.
_ROUND_ELEMENTS = 1 << 24


class _Matrix(NamedTuple):
    shard: Shard
    grad: Tensor
    stored: dict[str, Tensor]
    group: Mapping[str, Any]
    lr_factor: float
    momentum_variant: Variant
    momentum_kernel: Kernel
    weight_kernel: Kernel

    @property
    def owned(self) -> int:
        return self.shard.placement.stop - self.shard.placement.start


def prepare(
    step: Step, states: States, groups: Sequence[Mapping[str, Any]]
) -> Callable[[Sequence[Hyper], Mapping[torch.device, Controls]], Callable[[int], None]]:
    """Refuses what can be refused, and returns what stands in for `step.start`."""
    for group in groups:
        if not 0 <= group["ns_steps"] < 100:
            raise ValueError("Number of steps must be less than 100 for computational efficiency")
        if len(group["ns_coefficients"]) != 3:
            raise ValueError("Coefficients must be a tuple of exactly 3 values")
    found = [
        _matrix(shard, grad, for_kernels(states[shard.param]), groups[shard.group])
        for shard, grad in zip(step.shards, step.grads, strict=True)
    ]

    def start(
        hypers: Sequence[Hyper], controls: Mapping[torch.device, Controls]
    ) -> Callable[[int], None]:
        # All before any weights travel, or owners would wait for each other's matrices.
        for together in _rounds(found):
            _step(together, hypers, controls[together[0].shard.param.device])
        return lambda bucket: None

    return start


def _matrix(
    shard: Shard, grad: Tensor, stored: dict[str, Tensor], group: Mapping[str, Any]
) -> _Matrix:
    param = shard.param
    shape = param.shape if param.numel() else torch.Size((1, 1))
    factor = torch_private.muon_learning_rate(1.0, group["adjust_lr_fn"], shape)
    variant = Variant(shard.rule, shard.codec, torch.bfloat16, grad.dtype)
    momentum, weight = (
        kernels.kernel_for(shard.backend, each, param.device)
        for each in (variant, shard.variant(torch.bfloat16))
    )
    return _Matrix(shard, grad, stored, group, factor, variant, momentum, weight)


def _rounds(found: Sequence[_Matrix]) -> Iterator[list[_Matrix]]:
    alike = defaultdict(list)
    for matrix in found:
        alike[matrix.shard.placement.owners, matrix.shard.param.device].append(matrix)
    for (owners, _), members in alike.items():
        if isinstance(owners, dtensor.Spread):
            # A matrix for each rank. With like shapes together, all have as much work.
            members.sort(key=lambda matrix: matrices.work(matrix.shard.param.shape))
            size = matrices.capacity(owners)
            yield from (members[first : first + size] for first in range(0, len(members), size))
        else:
            for run in fill_buckets([matrix.owned for matrix in members], _ROUND_ELEMENTS):
                yield members[run.start : run.stop]


def _step(together: Sequence[_Matrix], hypers: Sequence[Hyper], controls: Controls) -> None:
    # Each kernel counts the step, so the second gets a copy of the count.
    counts = torch.stack([matrix.stored["step"] for matrix in together])
    directions, work = [], []
    for shard, grad, stored, *_, variant, kernel, _ in together:
        weight = shard.placement.local(shard.param)
        is_here = weight.numel() == shard.placement.stop - shard.placement.start
        directions.append(weight.new_empty(weight.shape if is_here else 0, dtype=torch.bfloat16))
        work.append(
            (kernel, shard.segment(directions[-1], stored, variant), grad, hypers[shard.group])
        )
    _launch(work, controls)

    work.clear()
    for matrix, update, count in zip(together, _updates(together, directions), counts, strict=True):
        shard, settings = matrix.shard, {**matrix.group, "lr_factor": matrix.lr_factor}
        weight, variant = shard.placement.local(shard.param), shard.variant(torch.bfloat16)
        segment = shard.segment(weight, matrix.stored | {"step": count}, variant)
        hyper = Hyper(hypers[shard.group].lr, variant.rule.hyperparameters(settings))
        work.append((matrix.weight_kernel, segment, update.contiguous(), hyper))
    _launch(work, controls._replace(clip=None, loss_scale=None))


def _updates(together: Sequence[_Matrix], directions: list[Tensor]) -> list[Tensor]:
    changes = [functools.partial(_orthogonalised, matrix.group) for matrix in together]
    if isinstance(spread := together[0].shard.placement.owners, dtensor.Spread):
        params = [matrix.shard.param for matrix in together]
        return matrices.changed_as_wholes(spread, params, directions, changes)
    return [change(each) for change, each in zip(changes, directions, strict=True)]


def _orthogonalised(group: Mapping[str, Any], direction: Tensor) -> Tensor:
    if not direction.numel():
        return direction
    settings = group["ns_coefficients"], group["ns_steps"], group["eps"]
    return torch_private.newton_schulz(direction, *settings)


def _launch(work: Sequence[tuple[Kernel, Segment, Tensor, Hyper]], controls: Controls) -> None:
    by_kernel = defaultdict(list)
    for kernel, segment, grad, hyper in work:
        by_kernel[kernel].append((segment, grad, hyper))
    for kernel, rows in by_kernel.items():
        kernel(rows, controls)
