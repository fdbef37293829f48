"""What a whole step depends on: the clip factor, the loss scale, overflows and norms."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from shardq8.backends import census
from shardq8.backends.work import Controls, Kernel, Work
from shardq8.optim import mesh
from shardq8.rules import Layerwise

if TYPE_CHECKING:
    from shardq8.optim.base import Optimizer8bit


class Call(NamedTuple):
    phase: int
    kernel: Kernel
    device: torch.device


def gather(optimizer: "Optimizer8bit", calls: dict[Call, Work]) -> dict[torch.device, Controls]:
    """Takes the census, if one is needed. Nothing here makes the host wait for a device."""
    clip = (
        optimizer._clip.factor_for(optimizer._unique_params(), stepping=True)
        if optimizer._clip
        else None
    )
    optimizer._clip.drop()
    # GradScaler sets these two for the length of the step.
    scale, found_inf = (getattr(optimizer, name, None) for name in ("grad_scale", "found_inf"))
    devices = dict.fromkeys(call.device for call in calls)
    controls = {
        device: Controls(_scalar(clip, device), _scalar(scale, device), _scalar(found_inf, device))
        for device in devices
    }

    # Every rank has the same groups, so all reach the one sum, whatever they own.
    groups = [optimizer.defaults | group for group in optimizer.param_groups]
    skips = any(group["skip_nonfinite"] for group in groups)
    has_norms = isinstance(optimizer._rule(groups[0]), Layerwise)
    if not (skips or has_norms):
        return controls
    params = optimizer._params()
    for device in devices or [param.device for param in params[:1]]:
        counts = census.empty(len(params) * has_norms, device)
        controls[device] = controls.get(device, Controls())._replace(
            census=counts, skips_nonfinite=skips
        )
    for call, work in calls.items():
        call.kernel(work, controls[call.device]._replace(measuring=True))
    if controls:
        total = _sum_everywhere(optimizer, (each.census for each in controls.values()))
        if skips:
            optimizer._skipped.count(total[0] > 0)
    return controls


def _scalar(value: Tensor | float | None, device: torch.device) -> Tensor | None:
    if value is None:
        return None
    return torch.as_tensor(value).detach().to(device, torch.float32).reshape(())


def _sum_everywhere(optimizer: "Optimizer8bit", parts: Iterable[Tensor | None]) -> Tensor:
    total, *others = (part for part in parts if part is not None)
    for other in others:
        total += other.to(total.device)
    optimizer._sharing.sum_(total)
    if optimizer._stepper.has_shards:
        mesh.sum_census_(total, optimizer._params())
    for other in others:
        other.copy_(total)
    return total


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
