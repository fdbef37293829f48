"""`step_in_backward`: each bucket is stepped, and its gradients freed, as its reduction lands."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from shardq8._compat import torch_private
from shardq8._log import log
from shardq8.comm.group import Group
from shardq8.optim.shard_set import ShardSet
from shardq8.parallel.buckets import Bucket
from shardq8.parallel.scheduler import Job, Pipeline
from shardq8.parallel.zero2.late_uses import UseWatcher
from shardq8.parallel.zero2.sharded_grad import ShardedGrad


def refusal(what: str, instead: str) -> str:
    return (
        f"{what} needs every gradient before the first weight changes, and step_in_backward=True "
        f"changes weights sooner. {instead}, or leave step_in_backward out."
    )


NO_LOSS_SCALING = refusal("Loss scaling, which float16 relies on,", "Train in bfloat16")
NO_CLIPPING_BY_NORM = refusal(
    "Clipping by the global norm",
    "Clip by value, with clip_value=... or the Trainer's gradient_clip_algorithm='value'",
)


def check_groups(groups: Iterable[Mapping[str, Any]]) -> None:
    if any(group.get("skip_nonfinite") for group in groups):
        raise ValueError(refusal("skip_nonfinite", "Look at the loss before calling backward"))


class BackwardStepper:
    """What lasts from pass to pass."""

    def __init__(self, world: Group, shard_sets: Iterable[ShardSet]) -> None:
        self.world, self.shard_sets = world, shard_sets
        self.clip_value: float | None = None
        self.is_accumulating = False
        self.held: set[Bucket] = set()
        """Those that wait for the end of the pass, on every rank."""
        self.uses = UseWatcher()
        self._needed_late: set[int] = set()
        self.has_begun = False
        """Whether a backward pass that steps is under way."""
        self._built_a_graph = self._loss_replays = False

    @contextlib.contextmanager
    def accumulating(self) -> Iterator[None]:
        """Backward passes inside reduce their gradients, and step nothing."""
        before, self.is_accumulating = self.is_accumulating, True
        try:
            yield
        finally:
            self.is_accumulating = before

    def seems_unused(self, param: Tensor) -> bool:
        """In the backward pass that is beginning."""
        return not (self.uses.has_hidden_use(param) or torch_private.will_get_gradient(param))

    def note_forward(self, is_first_pass: bool) -> None:
        """A gradient-cached loss runs the model without gradients, and with them during backward.

        It does so in pieces. Each needs the old weights, and nothing tells which is the last.
        """
        if not torch_private.in_backward():
            self._built_a_graph, self.has_begun = torch.is_grad_enabled(), False
        elif self._built_a_graph or self._loss_replays or not torch.is_grad_enabled():
            return
        elif self.has_begun:
            raise RuntimeError(
                "The model ran again during backward, as under a gradient-cached loss, after "
                "step_in_backward=True had begun to step its weights. Use that loss from the first "
                "step on, or leave step_in_backward out."
            )
        elif is_first_pass:
            self._loss_replays = True
            if self.world.rank == 0:
                log.info(
                    "shardq8 steps all parameters at the end of the backward pass, since the loss "
                    "runs the model during it. So step_in_backward saves no memory here."
                )

    def note_uses(self, named: Iterable[tuple[str | None, Tensor]]) -> None:
        """When a backward pass begins, whose forward passes are then all over."""
        if self.uses.has_seen_any:
            late = {id(p): name for name, p in named if self.uses.may_be_needed_late(p)}
            if self.world.rank == 0 and late.keys() - self._needed_late:
                log.info(
                    f"shardq8 steps {len(late)} parameters, such as "
                    f"{next(iter(late.values()))!r}, at the end of the backward pass, "
                    "since they are used more than once and not always with a gradient."
                )
            self._needed_late.update(late)
            self.uses.clear()

    def agree_on_held(self, buckets: Sequence[Bucket], unawaited: set[Bucket]) -> None:
        """A collective that waits for the device. `unawaited` ones may get a gradient late."""
        own = [
            self._loss_replays
            or bucket in unawaited
            or not self._needed_late.isdisjoint(map(id, bucket.members.values()))
            for bucket in buckets
        ]
        anyones = torch.tensor(own, dtype=torch.int32, device=self.world.device)
        self.world.all_reduce(anyones)
        self.held.difference_update(buckets)
        self.held.update(b for b, count in zip(buckets, anyones.tolist(), strict=True) if count)


class SteppingPass:
    """One backward pass that steps. It refuses what it can before any weight changes."""

    def __init__(
        self, stepper: BackwardStepper, buckets: Sequence[Bucket], pipeline: Pipeline
    ) -> None:
        self._stepper, self._pipeline, self._buckets = stepper, pipeline, buckets
        stepper.has_begun = True
        holders: dict[int, list[ShardSet]] = defaultdict(list)
        for shard_set in stepper.shard_sets:
            for key in set(map(id, shard_set.params())):
                holders[key].append(shard_set)
        self._params: dict[Bucket, dict[ShardSet, list[Tensor]]] = {}
        """Those of two optimizers are left for `step`, as those of an unconverted one are."""
        for bucket in buckets:
            for param in () if bucket.is_replicated else bucket.members.values():
                if len(shard_sets := holders[id(param)]) == 1 and param.requires_grad:
                    self._params.setdefault(bucket, {}).setdefault(shard_sets[0], []).append(param)
        sets_at_work = dict.fromkeys(
            shard_set for each in self._params.values() for shard_set in each
        )
        for shard_set in sets_at_work:
            check_groups(shard_set.groups())
        self._steps = {shard_set: shard_set.begin_in_backward() for shard_set in sets_at_work}
        self._users: dict[Bucket, Tensor] = {}
        self._changed: set[ShardSet] = set()
        self.stepped: set[Bucket] = set()
        self.has_failed = False

    def before_reducing(self, bucket: Bucket, used: Sequence[bool]) -> None:
        """Only a parameter that some rank used is stepped. A rank that used all knows that."""
        if bucket not in self._params or bucket in self._stepper.held:
            return
        device = next(iter(bucket.members.values())).device
        if all(used):
            counts = torch.ones(len(used), dtype=torch.int32, device=device)
        else:
            counts = self._users[bucket] = torch.tensor(used, dtype=torch.int32, device=device)
        start = functools.partial(self._stepper.world.start_sum, counts, None)
        self._pipeline.add(Job("users", len(self._buckets), start))

    def on_reduced(self, bucket: Bucket) -> None:
        if self.has_failed or bucket not in self._params or bucket in self._stepper.held:
            return
        if (counts := self._users.pop(bucket, None)) is not None:
            for param, users in zip(bucket.members.values(), counts.tolist(), strict=True):
                if not users and param.requires_grad:
                    param.grad = None
        self._step(bucket)

    def finish(self) -> None:
        """Once every gradient is final."""
        self._stepper.has_begun = False
        for bucket in self._params:
            if bucket not in self.stepped:
                self._step(bucket)
                self._pipeline.send()
        self._pipeline.drain()
        if self._stepper.clip_value is not None:
            self._clamp([p for bucket in self._buckets for p in bucket.members.values()])
        for shard_set in self._changed:
            shard_set.end_in_backward()

    def _step(self, bucket: Bucket) -> None:
        self.stepped.add(bucket)
        bucket.before_update()
        for shard_set, params in self._params[bucket].items():
            shares = [p.grad.share for p in params if isinstance(p.grad, ShardedGrad)]
            if not shares:
                continue
            filled = [share.values for share in shares if share.count]
            norms = iter(torch_private.each_norm(filled) if filled else ())
            self._clamp(params)
            self._steps[shard_set](bucket.number, params)
            self._changed.add(shard_set)
            for share in shares:
                share.spend(next(norms) if share.count else None, self._stepper.clip_value)
        for gather in bucket.gathers():
            start = functools.partial(self._start_gather, bucket, gather)
            self._pipeline.follow_with(Job("gather", bucket.most_in_flight, start))

    def _clamp(self, params: Sequence[Tensor]) -> None:
        if (bound := self._stepper.clip_value) is None:
            return
        grads = [param.grad for param in params if param.grad is not None]
        held = [grad.share.values if isinstance(grad, ShardedGrad) else grad for grad in grads]
        if filled := [values for values in held if values.numel()]:
            torch_private.foreach_clamp_(filled, bound)

    def _start_gather(
        self, bucket: Bucket, gather: Callable[[], Callable[[], object]]
    ) -> Callable[[], None]:
        finish = gather()

        def finish_unless_failed() -> None:
            # By the time a failed pass is cleared away, a checkpoint may have been loaded.
            kept = [(p, p.clone()) for p in bucket.members.values()] if self.has_failed else []
            finish()
            for param, values in kept:
                param.data.copy_(values)

        return finish_unless_failed
