"""What a whole step depends on: the clip factor, the loss scale, overflows and norms.

Nothing here makes the host wait for a device.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from shardq8.kernels import census
from shardq8.kernels.interface import PLAIN, Controls, Hyper
from shardq8.optim.update import norms
from shardq8.optim.update.plan import Step, StepPlan

ByDevice = dict[torch.device, Controls]


class SkipCount:
    """It lives on the device, so that counting needs no wait and a CUDA graph counts too."""

    def __init__(self) -> None:
        self._count = torch.zeros((), dtype=torch.int64, device="cpu")

    def count(self, skipped: Tensor) -> None:
        self._count = self._count.to(skipped.device).add_(skipped)

    def reset(self, count: int) -> None:
        self._count.fill_(count)

    def __int__(self) -> int:
        return int(self._count)


def scalars(
    step: Step,
    clip: Tensor | None = None,
    loss_scale: Tensor | None = None,
    found_inf: Tensor | None = None,
) -> ByDevice:
    return {
        device: Controls(
            _scalar(clip, device), _scalar(loss_scale, device), _scalar(found_inf, device)
        )
        for device in dict.fromkeys(batch.device for batch in step.batches)
    }


def _scalar(value: Tensor | float | None, device: torch.device) -> Tensor | None:
    if value is None:
        return None
    if not isinstance(value, Tensor):
        return torch.full((), value, dtype=torch.float32, device=device)
    return value.detach().to(device, torch.float32).reshape(())


def with_census(
    controls: ByDevice,
    plan: StepPlan,
    step: Step,
    hypers: Sequence[Hyper],
    needs_norms: bool,
    skipped: SkipCount | None,
) -> ByDevice:
    """Measures all gradients. With `skipped`, one that is not finite will skip the step."""
    if not plan.shards:
        return controls
    parameters = (plan.shards[-1].position + 1) * needs_norms
    # A rank without gradients still takes part in the sum.
    counts = {d: census.empty(parameters, d) for d in controls or [plan.shards[0].param.device]}
    controls = {
        device: controls.get(device, PLAIN)._replace(
            census=own, skips_nonfinite=skipped is not None
        )
        for device, own in counts.items()
    }
    step.measure(hypers, controls)
    total, *others = counts.values()
    for other in others:
        total += other.to(total.device)
    norms.sum_census_(total, plan.by_owners)
    for other in others:
        other.copy_(total)
    if skipped is not None:
        skipped.count(total[0] > 0)
    return controls
