"""One step of one optimizer, a bucket at a time. Nothing here makes the host wait for a device."""

import functools
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from shardq8._compat import torch_private
from shardq8.kernels import census
from shardq8.kernels.interface import PLAIN, Controls, Hyper
from shardq8.optim import background
from shardq8.optim.placement.base import Owners
from shardq8.optim.shard import Shard
from shardq8.optim.state.param_state import for_kernels
from shardq8.optim.update.plan import Batch, BoundPlan, States, StepPlan


class SkipCount:
    """Counts skipped steps on the device, which needs no wait and works in a CUDA graph."""

    def __init__(self) -> None:
        self._count = torch.zeros((), dtype=torch.int64, device="cpu")

    def count(self, skipped: Tensor) -> None:
        self._count = self._count.to(skipped.device).add_(skipped)

    def reset(self, count: int) -> None:
        self._count.fill_(count)

    def __int__(self) -> int:
        return int(self._count)


@dataclass(eq=False)
class Updater(ABC):
    """One kind of update. All that can be refused is refused before `start`."""

    plan: StepPlan
    bound: BoundPlan
    states: States
    groups: Sequence[Mapping[str, Any]]
    hypers: Sequence[Hyper]

    def __post_init__(self) -> None:
        self._controls = dict.fromkeys((batch.device for batch in self.bound.batches), PLAIN)
        self.in_background: list[Future[None]] = []

    def scale_gradients(
        self, clip: Tensor | None, loss_scale: Tensor | None, found_inf: Tensor | None
    ) -> None:
        """Has the kernels clip and unscale the gradients, and skip the step after an overflow."""
        for device in self._controls:
            self._controls[device] = Controls(
                _scalar(clip, device), _scalar(loss_scale, device), _scalar(found_inf, device)
            )

    def take_census(self, needs_norms: bool, skipped: SkipCount | None) -> None:
        """Measures all gradients. With `skipped`, one that is not finite will skip the step."""
        if not (shards := self.plan.shards):
            return
        parameters = (shards[-1].position + 1) * needs_norms
        # A rank without gradients still takes part in the sum.
        devices = self._controls or [shards[0].device]
        counts = {device: census.empty(parameters, device) for device in devices}
        for device, own in counts.items():
            controls = self._controls.get(device, PLAIN)
            self._controls[device] = controls._replace(
                census=own, skips_nonfinite=skipped is not None
            )
        for batch in self.bound.batches:
            measuring = self._controls[batch.device]._replace(measuring=True)
            batch.start(self._grads_of(batch), self._census_hypers, measuring)(
                0, len(batch.members)
            )
        total, *others = counts.values()
        for other in others:
            total += other.to(total.device)
        _sum_census_(total, self.plan.by_owners)
        for other in others:
            other.copy_(total)
        if skipped is not None:
            skipped.count(total[0] > 0)

    @abstractmethod
    def start(self) -> None:
        """Counts the step. From here on, weights may change."""

    @abstractmethod
    def update(self, bucket: int) -> None:
        """Leaves the new weights in this rank's shards of the bucket."""

    def update_in_background(self, buckets: Sequence[int]) -> None:
        """Updates buckets that are on the host, in this order. It may return before they end."""
        for bucket in buckets:
            self.update(bucket)

    @property
    def _census_hypers(self) -> Sequence[Hyper]:
        return self.hypers

    def _grads_of(self, batch: Batch) -> list[Tensor]:
        return list(map(self.bound.grads.__getitem__, batch.members))


class ElementwiseUpdater(Updater):
    """Runs a rule whose one fused kernel reads the gradient and writes the state and weights."""

    def start(self) -> None:
        self._started = [
            (batch.start(self._grads_of(batch), self.hypers, self._controls[batch.device]), batch)
            for batch in self.bound.batches
        ]

    def update(self, bucket: int) -> None:
        for update_rows, batch in self._started:
            if bucket in batch.rows:
                update_rows(*batch.rows[bucket])

    def update_in_background(self, buckets: Sequence[int]) -> None:
        memory = self._memory_by_bucket()
        used = [bucket for bucket in buckets if memory[bucket]]
        # A plain tensor that a user has kept, as from `state_dict()`, could not be made to wait.
        exposed = {each for each in used if any(map(torch_private.shares_memory, memory[each]))}
        super().update_in_background([each for each in buckets if each in exposed])
        for bucket in (each for each in used if each not in exposed):
            update = functools.partial(self.update, bucket)
            self.in_background.append(background.submit(update, memory[bucket]))

    def _memory_by_bucket(self) -> dict[int, list[Tensor]]:
        """Returns the weights, gradients and state that the kernels read and write."""
        memory: dict[int, list[Tensor]] = defaultdict(list)
        for shard, grad in zip(self.bound.shards, self.bound.grads, strict=True):
            state = for_kernels(self.states[shard.param])
            tensors = [shard.placement.local(shard.param), grad, state["step"]]
            tensors += [state[field.name] for field in shard.variant(grad.dtype).fields()]
            memory[shard.placement.bucket] += filter(Tensor.numel, tensors)
        return memory


def _scalar(value: Tensor | float | None, device: torch.device) -> Tensor | None:
    if value is None:
        return None
    if not isinstance(value, Tensor):
        return torch.full((), value, dtype=torch.float32, device=device)
    return value.detach().to(device, torch.float32).reshape(())


def _sum_census_(counts: Tensor, by_owners: Mapping[Owners, Sequence[Shard]]) -> None:
    """Each parameter's words are summed over its own owners, and word 0 over all."""
    for owners, shards in by_owners.items():
        if len(by_owners) == 1 or len(counts) == 1:
            counts.copy_(owners.reduce(counts))
            continue
        # Views, since indexing by a list would upload it, and wait for the device.
        parts = [counts[:1], *(census.sums_of(counts, shard.position).view(-1) for shard in shards)]
        total = owners.reduce(torch.cat(parts))
        torch_private.foreach_copy_(parts, total.split([len(part) for part in parts]))
