"""`step_in_backward`: each bucket is stepped, and its gradients freed, as its reduction lands."""

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from shardq8._compat import torch_private
from shardq8._log import log
from shardq8.comm.group import Group
from shardq8.config import NO_SKIPPING
from shardq8.optim.engine import Engine
from shardq8.optim.shard_set import ShardSet
from shardq8.parallel.buckets import Bucket
from shardq8.parallel.scheduler import Collectives, Operation, Scheduler
from shardq8.parallel.zero2.late_uses import UseWatcher
from shardq8.parallel.zero2.sharded_grad import GradShard, ShardedGrad


def check_groups(groups: Iterable[Mapping[str, Any]]) -> None:
    if any(group.get("skip_nonfinite") for group in groups):
        raise ValueError(NO_SKIPPING)


class BackwardStepper:
    """Holds what `step_in_backward` remembers from one pass to the next."""

    def __init__(
        self, engine: Engine, world: Group, shard_sets: Iterable[ShardSet], clip_value: float | None
    ) -> None:
        self.engine, self.world, self.shard_sets = engine, world, shard_sets
        self.clip_value = clip_value
        self.is_accumulating = False
        self.held: set[Bucket] = set()
        """The buckets that every rank steps only at the end of the pass."""
        self.use_watcher = UseWatcher()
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
        """Whether the backward pass that is beginning will give this parameter no gradient."""
        return not (
            self.use_watcher.has_hidden_use(param) or torch_private.will_get_gradient(param)
        )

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
        """Finds the weights that are needed late, once a backward pass has begun."""
        if self.use_watcher.has_seen_any:
            late = {id(p): name for name, p in named if self.use_watcher.may_be_needed_late(p)}
            if self.world.rank == 0 and late.keys() - self._needed_late:
                log.info(
                    f"shardq8 steps {len(late)} parameters, such as "
                    f"{next(iter(late.values()))!r}, at the end of the backward pass, "
                    "since they are used more than once and not always with a gradient."
                )
            self._needed_late.update(late)
            self.use_watcher.clear()

    def agree_on_held(self, buckets: Sequence[Bucket], unawaited: set[Bucket]) -> None:
        """Sets `held` on every rank, and waits for the device. `unawaited` buckets may be late."""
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
        self, stepper: BackwardStepper, buckets: Sequence[Bucket], scheduler: Scheduler
    ) -> None:
        self._stepper, self._scheduler, self._buckets = stepper, scheduler, buckets
        stepper.has_begun = True
        holders: dict[int, list[ShardSet]] = defaultdict(list)
        for shard_set in stepper.shard_sets:
            for key in set(map(id, shard_set.params())):
                holders[key].append(shard_set)
        self._params: dict[Bucket, dict[ShardSet, list[Tensor]]] = {}
        """What this pass steps. Parameters of two optimizers, or of an unconverted one, wait."""
        for bucket in buckets:
            for param in () if bucket.is_replicated else bucket.members.values():
                if len(shard_sets := holders[id(param)]) == 1 and param.requires_grad:
                    self._params.setdefault(bucket, {}).setdefault(shard_sets[0], []).append(param)
        sets_at_work = dict.fromkeys(
            shard_set for each in self._params.values() for shard_set in each
        )
        for shard_set in sets_at_work:
            check_groups(shard_set.groups())
        for shard_set in sets_at_work:
            shard_set.begin_in_backward()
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
        self._scheduler.add(Operation("users", len(self._buckets), self._count_users(counts)))

    def on_reduced(self, bucket: Bucket) -> None:
        if self.has_failed or bucket not in self._params or bucket in self._stepper.held:
            return
        if (counts := self._users.pop(bucket, None)) is not None:
            for param, users in zip(bucket.members.values(), counts.tolist(), strict=True):
                if not users and param.requires_grad:
                    param.grad = None
        self._step(bucket)

    def finish(self) -> None:
        """Steps the buckets that were held, now that every gradient is final."""
        self._stepper.has_begun = False
        for bucket in self._params:
            if bucket not in self.stepped:
                self._step(bucket)
                self._scheduler.send()
        self._scheduler.drain()
        if self._stepper.clip_value is not None:
            self._clamp([p for bucket in self._buckets for p in bucket.members.values()])
        for shard_set in self._changed:
            shard_set.end_in_backward()

    def _step(self, bucket: Bucket) -> None:
        self.stepped.add(bucket)
        engine, updaters = self._stepper.engine, []
        spent: list[tuple[GradShard, Tensor | None]] = []
        for shard_set, params in self._params[bucket].items():
            shards = [p.grad.shard for p in params if isinstance(p.grad, ShardedGrad)]
            if not shards:
                continue
            filled = [shard.values for shard in shards if shard.count]
            norms = iter(torch_private.each_norm(filled) if filled else ())
            spent += ((shard, next(norms) if shard.count else None) for shard in shards)
            self._clamp(params)
            updaters.append(shard_set.start_in_backward(bucket.number, params))
            self._changed.add(shard_set)
        engine.step_bucket(bucket.number if engine.ranks > 1 else 0, updaters)
        for shard, norm in spent:
            shard.spend(norm, self._stepper.clip_value)

    def _count_users(self, counts: Tensor) -> Collectives[None]:
        pending = self._stepper.world.start_sum(counts, None)
        yield
        pending.wait()

    def _clamp(self, params: Sequence[Tensor]) -> None:
        if (bound := self._stepper.clip_value) is None:
            return
        grads = [param.grad for param in params if param.grad is not None]
        held = [grad.shard.values if isinstance(grad, ShardedGrad) else grad for grad in grads]
        if filled := [values for values in held if values.numel()]:
            torch_private.foreach_clamp_(filled, bound)
