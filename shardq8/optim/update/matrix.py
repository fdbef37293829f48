"""Updates that work on whole matrices: a kernel for the momentum, a transform, and a kernel that
adds the result to the weights."""

import functools
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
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
from shardq8.optim.update.updater import Updater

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


class MatrixUpdater(Updater):
    """Brings each matrix to one rank. A subclass says what happens to it there."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for group in self.groups:
            self.check_group(group)
        self._matrices = list(map(self._matrix, self.bound.shards, self.bound.grads))

    @abstractmethod
    def check_group(self, group: Mapping[str, Any]) -> None:
        """Raises if the param group's settings are not valid."""

    @abstractmethod
    def lr_factor(self, group: Mapping[str, Any], shape: torch.Size) -> float:
        """Returns what the learning rate of a matrix of this shape is multiplied by."""

    @abstractmethod
    def transform(self, group: Mapping[str, Any], direction: Tensor) -> Tensor:
        """Turns the whole direction that the momentum gives into the update."""

    def start(self) -> None:
        # All before any weights travel, or owners would wait for each other's matrices.
        for together in _rounds(self._matrices):
            self._step(together, self._controls[together[0].shard.device])

    def update(self, bucket: int) -> None:
        """Does nothing, since `start` has updated every matrix."""

    @property
    def _census_hypers(self) -> Sequence[Hyper]:
        # The plan's kernel is the one for the weights, and only looks for what is not finite.
        return [Hyper(0.0, (0.0, 0.0))] * len(self.hypers)

    def _matrix(self, shard: Shard, grad: Tensor) -> _Matrix:
        param, group = shard.param, self.groups[shard.group]
        stored = for_kernels(self.states[param])
        shape = param.shape if param.numel() else torch.Size((1, 1))
        factor = self.lr_factor(group, shape)
        variant = Variant(shard.rule, shard.codec, torch.bfloat16, grad.dtype)
        momentum, weight = (
            kernels.kernel_for(shard.backend, each, shard.device)
            for each in (variant, shard.variant(torch.bfloat16))
        )
        return _Matrix(shard, grad, stored, group, factor, variant, momentum, weight)

    def _step(self, together: Sequence[_Matrix], controls: Controls) -> None:
        # Each kernel counts the step, so the second gets a copy of the count.
        counts = torch.stack([matrix.stored["step"] for matrix in together])
        directions, launches = [], []
        for shard, grad, stored, *_, variant, kernel, _ in together:
            weight = shard.placement.local(shard.param)
            is_here = weight.numel() == shard.placement.stop - shard.placement.start
            directions.append(
                weight.new_empty(weight.shape if is_here else 0, dtype=torch.bfloat16)
            )
            launches.append(
                (
                    kernel,
                    shard.segment(directions[-1], stored, variant),
                    grad,
                    self.hypers[shard.group],
                )
            )
        _launch(launches, controls)

        launches.clear()
        for matrix, update, count in zip(
            together, self._updates(together, directions), counts, strict=True
        ):
            shard, settings = matrix.shard, {**matrix.group, "lr_factor": matrix.lr_factor}
            weight, variant = shard.placement.local(shard.param), shard.variant(torch.bfloat16)
            segment = shard.segment(weight, matrix.stored | {"step": count}, variant)
            hyper = Hyper(self.hypers[shard.group].lr, variant.rule.hyperparameters(settings))
            launches.append((matrix.weight_kernel, segment, update.contiguous(), hyper))
        _launch(launches, controls._replace(clip=None, loss_scale=None))

    def _updates(self, together: Sequence[_Matrix], directions: list[Tensor]) -> list[Tensor]:
        changes = [functools.partial(self.transform, matrix.group) for matrix in together]
        if isinstance(spread := together[0].shard.placement.owners, dtensor.Spread):
            params = [matrix.shard.param for matrix in together]
            return matrices.changed_as_wholes(spread, params, directions, changes)
        return [change(each) for change, each in zip(changes, directions, strict=True)]


class MuonUpdater(MatrixUpdater):
    """Orthogonalises each matrix with torch's own Newton-Schulz iteration."""

    def check_group(self, group: Mapping[str, Any]) -> None:
        if not 0 <= group["ns_steps"] < 100:
            raise ValueError("Number of steps must be less than 100 for computational efficiency")
        if len(group["ns_coefficients"]) != 3:
            raise ValueError("Coefficients must be a tuple of exactly 3 values")

    def lr_factor(self, group: Mapping[str, Any], shape: torch.Size) -> float:
        return torch_private.muon_learning_rate(1.0, group["adjust_lr_fn"], shape)

    def transform(self, group: Mapping[str, Any], direction: Tensor) -> Tensor:
        if not direction.numel():
            return direction
        settings = group["ns_coefficients"], group["ns_steps"], group["eps"]
        return torch_private.newton_schulz(direction, *settings)


def _rounds(found: Sequence[_Matrix]) -> Iterator[list[_Matrix]]:
    alike = defaultdict(list)
    for matrix in found:
        alike[matrix.shard.placement.owners, matrix.shard.device].append(matrix)
    for (owners, _), members in alike.items():
        if isinstance(owners, dtensor.Spread):
            # A matrix for each rank. With like shapes together, all have as much work.
            members.sort(key=lambda matrix: matrices.cost(matrix.shard.param.shape))
            size = matrices.capacity(owners)
            yield from (members[first : first + size] for first in range(0, len(members), size))
        else:
            for span in fill_buckets([matrix.owned for matrix in members], _ROUND_ELEMENTS):
                yield members[span.start : span.stop]


def _launch(launches: Sequence[tuple[Kernel, Segment, Tensor, Hyper]], controls: Controls) -> None:
    by_kernel = defaultdict(list)
    for kernel, segment, grad, hyper in launches:
        by_kernel[kernel].append((segment, grad, hyper))
    for kernel, rows in by_kernel.items():
        kernel(rows, controls)
