"""Turns parameters into calls of kernels, by a plan that lasts until something changes."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardq8 import kernels
from shardq8._compat import torch_private
from shardq8.kernels.interface import Kernel, Segment, Start
from shardq8.optim import checks, noise, pinned
from shardq8.optim.placement.base import Owners
from shardq8.optim.shard import Shard
from shardq8.optim.state import live_state, param_state
from shardq8.optim.state.param_state import ParamState

States = MutableMapping[Tensor, Any]
_grad = attrgetter("grad")
_is_tensor = type.__instancecheck__.__get__(Tensor)


class _Binding(NamedTuple):
    """A checked parameter with its state, valid for as long as its signature stays the same."""

    signature: object
    segment: Segment
    kernel: Kernel


class Batch(NamedTuple):
    """The parameters that share a kernel, as the rows of one table."""

    start: Start
    device: torch.device
    members: list[int]
    """Each row's place among the parameters that have a gradient."""
    rows: dict[int, tuple[int, int]]
    """For each bucket, the first of its rows and the end of them."""


class BoundPlan(NamedTuple):
    """The parameters of a plan that have a gradient in this step, with those gradients."""

    batches: list[Batch]
    shards: list[Shard]
    params: list[Tensor]
    grads: list[Tensor]


class StepPlan:
    def __init__(self, shards: Sequence[Shard]) -> None:
        self.shards = shards
        self._params = [shard.param for shard in shards]
        self._is_direct = all(shard.placement.is_direct for shard in shards)
        self._bindings: dict[Shard, _Binding] = {}
        self._batches: list[Batch] = []
        self._record = Record([], [], [], [], {})
        self._subsets: dict[object, tuple[list[int], StepPlan]] = {}
        self._offloading: set[torch.device | None] = {None}

    @functools.cached_property
    def by_owners(self) -> dict[Owners, list[Shard]]:
        grouped = defaultdict(list)
        for shard in self.shards:
            grouped[shard.placement.owners].append(shard)
        return grouped

    def subset(self, key: object, params: Sequence[Tensor]) -> "StepPlan":
        """Returns a plan for some of the parameters, and keeps it under `key` for the next step."""
        identities = list(map(id, params))
        if key not in self._subsets or self._subsets[key][0] != identities:
            chosen = set(identities)
            self._subsets[key] = (
                identities,
                StepPlan([s for s in self.shards if id(s.param) in chosen]),
            )
        return self._subsets[key][1]

    def live_buckets(self) -> list[int]:
        """Leaves frozen buckets out, but not unused ones, on which the ranks could disagree."""
        return [bucket for bucket, params in self._by_bucket if any(map(_is_live, params))]

    @functools.cached_property
    def _by_bucket(self) -> list[tuple[int, list[Tensor]]]:
        grouped = defaultdict(list)
        for shard in self.shards:
            grouped[shard.placement.bucket].append(shard.param)
        return sorted(grouped.items())

    def bind(self, states: States, capturing: bool, check: Callable[[], None]) -> BoundPlan:
        """Checks this step's tensors, and calls `check` before it makes or changes any state."""
        grads = list(map(_grad, self._params))
        has_grad = [grad is not None for grad in grads]
        shards = list(itertools.compress(self.shards, has_grad))
        params = list(itertools.compress(self._params, has_grad))
        grads = list(itertools.compress(grads, has_grad))
        if self._is_direct and self._record.fits(has_grad, params, grads, states):
            return BoundPlan(self._batches, shards, params, grads)
        weights = [shard.placement.local(shard.param) for shard in shards]
        grads = [s.placement.local_grad(s.param, g) for s, g in zip(shards, grads, strict=True)]
        if not self._record.fits(has_grad, weights, grads, states):
            self._rebind(shards, weights, grads, states, capturing, check)
            self._batches = self._batched(shards, grads)
            self._record = Record(has_grad, params, weights, grads, states)
        return BoundPlan(self._batches, shards, params, grads)

    def _rebind(
        self,
        shards: Sequence[Shard],
        weights: Sequence[Tensor],
        grads: Sequence[Tensor],
        states: States,
        capturing: bool,
        check: Callable[[], None],
    ) -> None:
        fresh = {}
        for shard, weight, grad in zip(shards, weights, grads, strict=True):
            held, binding = states.get(shard.param), self._bindings.get(shard)
            if binding is None or binding.signature != signature(weight, grad, held):
                if capturing:  # every replay would make the state afresh
                    raise RuntimeError(f"Take one step of {shard.label} before capturing it.")
                fresh[shard] = weight, grad, *_bind(shard, weight, grad, held or {})
        if fresh:
            check()
            checks.check_disjoint(shards)
            for gpu in self._offloading:  # the old bindings may be all that holds some state
                pinned.wait_for(gpu)
            for gpu in {shard.offloaded_from for shard in fresh} - self._offloading:
                assert gpu is not None
                self._offloading.add(gpu)
                pinned.wait_before_freeing(self, gpu)
            for shard, (weight, grad, segment, kernel, state) in fresh.items():
                param_state.keep(states, shard.param, state)
                noise.note(shard.param, state)
                marks = signature(weight, grad, states[shard.param])
                self._bindings[shard] = _Binding(marks, segment, kernel)

    def _batched(self, shards: Sequence[Shard], grads: Sequence[Tensor]) -> list[Batch]:
        by_kernel = defaultdict(list)
        for member, shard in sorted(enumerate(shards), key=lambda pair: pair[1].placement.bucket):
            by_kernel[self._bindings[shard].kernel].append(member)
        batches = []
        for kernel, members in by_kernel.items():
            rows = [
                (self._bindings[shards[at]].segment, grads[at], shards[at].group) for at in members
            ]
            ranges: dict[int, tuple[int, int]] = {}
            for row, member in enumerate(members):
                bucket = shards[member].placement.bucket
                ranges[bucket] = ranges.get(bucket, (row,))[0], row + 1
            batches.append(Batch(kernel.plan(rows), rows[0][0].weight.device, members, ranges))
        return batches


def _is_live(param: Tensor) -> bool:
    return param.requires_grad or param.grad is not None


def _bind(
    shard: Shard, weight: Tensor, grad: Tensor, held: Mapping[str, Any]
) -> tuple[Segment, Kernel, ParamState]:
    checks.check_tensors(shard, weight, grad)
    state, variant = live_state.usable(shard, held), shard.variant(grad.dtype)
    if shard.stochastic and "step" not in held:
        state.update(noise.for_fresh_state(shard.param))
    kernel = kernels.kernel_for(shard.backend, variant, weight.device)
    return shard.segment(weight, param_state.for_kernels(state), variant), kernel, state


class Record:
    """Tells whether tensors still have the addresses, shapes and dtypes that the tables hold.

    Kernels write through those addresses, so every step asks first. That is all that a steady step
    does per tensor, so it has no loop in Python. The gradients' addresses are free to change.
    """

    def __init__(
        self,
        has_grad: list[bool],
        params: Sequence[Tensor],
        weights: Sequence[Tensor],
        grads: Sequence[Tensor],
        states: Mapping[Tensor, Any],
    ) -> None:
        self._has_grad, self._params = has_grad, params
        # No kernel reads an empty gradient, and many may be one object, which torch's test refuses.
        self._is_read = [grad.numel() > 0 for grad in grads]
        self._are_alike = torch_private.test_of_likeness(self._tensors(weights, grads))
        self._addresses = _addresses(weights, list(map(states.get, params)))

    def fits(
        self,
        has_grad: list[bool],
        weights: Sequence[Tensor],
        grads: Sequence[Tensor],
        states: Mapping[Tensor, Any],
    ) -> bool:
        return (
            has_grad == self._has_grad
            and self._are_alike(*self._tensors(weights, grads))
            and _addresses(weights, list(map(states.get, self._params))) == self._addresses
        )

    def _tensors(self, weights: Sequence[Tensor], grads: Sequence[Tensor]) -> list[Tensor]:
        return [*weights, *itertools.compress(grads, self._is_read)]


def signature(weight: Tensor, grad: Tensor, state: Any) -> object:
    """Describes one parameter as `Record` does many, in a value to compare."""
    try:
        kinds = [
            (type(t), t.device, t.layout, t.dtype, t.shape, t.stride()) for t in (weight, grad)
        ]
        return kinds, _addresses([weight], [state])
    except RuntimeError:  # it has no strides, and binding it anew will say so
        return object()


def _addresses(weights: Sequence[Tensor], states: Sequence[Any]) -> object:
    try:
        stored = itertools.chain.from_iterable(map(dict.values, states))
        # Other code may keep numbers there.
        tensors = itertools.chain(weights, filter(_is_tensor, stored))
        sizes = list(map(len, states))
        return list(map(id, states)), sizes, list(map(Tensor.data_ptr, tensors))
    except (RuntimeError, TypeError):  # binding anew will put that right, or refuse it
        return object()
