"""Stage 2, from set-up to the step. It is stage 1 with a reducer in place of DDP.

A gradient goes from autograd to `Reducer._on_gradient`, over its bucket's `Wire.reduce`, and into a
`ShardedGrad` in `Reducer._land`. The kernel gets it through `_WithItsGradient.local_grad`.
"""

import functools
import warnings
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from shardq8._compat import torch_private
from shardq8.codecs import FP32
from shardq8.comm.group import device_of
from shardq8.comm.hybrid import Groups
from shardq8.config import NO_CLIPPING_BY_NORM, NO_LOSS_SCALING, Config
from shardq8.optim.placement.base import Placement
from shardq8.optim.placement.lanes import OneLane
from shardq8.optim.shard_set import ShardSet, shard_set_of
from shardq8.optim.wrapping import with_inner
from shardq8.parallel.buckets import Bucket
from shardq8.parallel.engine import require_outside_backward
from shardq8.parallel.sparse import sparse_parameters
from shardq8.parallel.wires import compressed
from shardq8.parallel.wrappers import WithoutDdp
from shardq8.parallel.zero1.engine import TAKEN_OVER, Zero1Engine
from shardq8.parallel.zero2 import in_backward
from shardq8.parallel.zero2.in_backward import BackwardStepper
from shardq8.parallel.zero2.reducer import Reducer
from shardq8.parallel.zero2.sharded_grad import ShardedGrad, spent_error, unreduced_error


@dataclass(frozen=True)
class _WithItsGradient(Placement):
    name: str | None = None
    is_direct = False

    def local_grad(self, param: Tensor, grad: Tensor) -> Tensor:
        if not isinstance(grad, ShardedGrad) or grad.shard.unreduced is not None:
            error = unreduced_error()
            error.add_note(f"It is the gradient of parameter {self.name!r}.")
            raise error
        return grad.shard.values

    def grad_for_norm(self, param: Tensor, grad: Tensor, order: float) -> Tensor:
        values = self.local_grad(param, grad)
        if isinstance(grad, ShardedGrad) and grad.shard.spent is not None:
            if order != 2:
                raise spent_error()
            return grad.shard.for_norm
        return values

    def knows_norm(self, grad: Tensor) -> bool:
        return isinstance(grad, ShardedGrad) and grad.shard.norm is not None

    def grad_shape(self, param: Tensor) -> tuple[int, ...]:
        return (self.stop - self.start,)


class Zero2Engine(Zero1Engine):
    stage = 2
    tolerates_others = False
    sharded = "shardq8 does not shard its state and its gradients"

    def __init__(self, module: nn.Module, config: Config, groups: Groups) -> None:
        super().__init__(module, config, groups)
        self.stepper = None
        if config.step_in_backward:
            weakly = weakref.proxy(self)
            self.stepper = BackwardStepper(weakly, self.group, self.shard_sets, config.clip_value)
        step_count = functools.partial(_step_count, self.shard_sets)
        self._compression, between_replicas = compressed.set_up(module, config, groups, step_count)
        self.reducer = Reducer(groups, self.scheduler, self.stepper, between_replicas)
        self.reducer.before_pass = self.overlap.wait if self.overlap else None
        self.reducer.home.move_to_current(device_of(module))
        self._replicated: set[Tensor] = set()
        """The parameters whose whole gradient every rank gets."""

    def _new_wrapper(self) -> nn.Module:
        return Stage2Model(self)

    @property
    def description(self) -> str:
        options = (
            ", stepping in backward" * bool(self.stepper) + ", compressed" * self.config.compress
        )
        return super().description + options

    def check_converted(self, optimizer: Optimizer) -> None:
        if self.stepper:
            in_backward.check_groups(optimizer.param_groups)
        if self.config.compress and shard_set_of(optimizer).needs_matrices and self.group.rank == 0:
            warnings.warn(
                "compress=True leaves Muon's matrices uncompressed, since Newton-Schulz would "
                "amplify the error. The parameters of other optimizers are compressed.",
                stacklevel=1,
            )

    def leave_whole(self, optimizer: Optimizer) -> None:
        super().leave_whole(optimizer)
        groups = [group for each in with_inner(optimizer) for group in each.param_groups]
        params = [param for group in groups for param in group["params"]]
        if not all(map(self._names.__contains__, params)):
            self._names = self.synchronised()
        self._replicate(params)

    def placement(self, param: Tensor, undivided: bool) -> Placement:
        lane, owners = super().placement(param, undivided), self._owners
        if param in self._replicated:
            return lane
        return _WithItsGradient(
            lane.start, lane.stop, lane.owners, owners, lane.bucket, self.name(param)
        )

    def before_forward(self) -> AbstractContextManager[object] | None:
        """Returns what must surround the forward pass, if anything must."""
        if self.stepper:
            self.stepper.note_forward(self.reducer.has_unobserved)
        if self.is_released or not torch.is_grad_enabled():
            return None
        if self.rivals:
            self.release_rivals()
        self.reducer.abandon_failed_pass()
        self.reducer.home.move_to_current(device_of(self.module))
        self._follow_parameters()
        if self.stepper is None:
            return None
        kind = (device_of(self.module) or torch.device("cpu")).type
        if torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) == torch.float16:
            raise RuntimeError(NO_LOSS_SCALING)
        return self.stepper.use_watcher if self.reducer.has_unobserved else None

    def _follow_parameters(self) -> None:
        """Parameters may have been added to an optimizer, or unfrozen, since the last pass."""
        for optimizer in list(self.unconverted):
            self.leave_whole(optimizer)
        for shard_set in list(self.shard_sets):
            shard_set.admit()
        self.reducer.has_master_weights = {
            id(param)
            for shard_set in self.shard_sets
            for group in shard_set.groups()
            for param in (group["params"] if group["master_weights"] else ())
        } - set(map(id, self._replicated))
        # Those that no optimizer steps are reduced too, or norms would differ from rank to rank.
        if spare := [p for p in self._names if p.requires_grad and not self.reducer.watches(p)]:
            self._replicate(set(sparse_parameters(self.module)).intersection(spare))
            self._spare.update(spare)
            self._place(dict.fromkeys(p for p in spare if p not in self._replicated), False)

    def accumulating(self) -> AbstractContextManager[None]:
        """Each pass is reduced, since whole gradients would undo what this stage saves."""
        return self.stepper.accumulating() if self.stepper else nullcontext()

    def require_ready(self) -> None:
        require_outside_backward()
        self.reducer.require_idle()
        super().require_ready()

    def require_reduced(self, params: Iterable[Tensor]) -> None:
        """Another engine's reducer may cut the gradients at other places than our state."""
        if self.is_released and any(param.grad is not None for param in params):
            raise RuntimeError(TAKEN_OVER)

    def _in_order_of_need(self, buckets: Iterable[int]) -> list[int]:
        """What gets its gradients last is used first, in whatever order the model lists it."""
        return sorted(buckets, key=lambda bucket: -self.reducer.turn_of(self.buckets[bucket]))

    def require_unstepped_gradients(self) -> None:
        if self.stepper:
            raise RuntimeError(NO_CLIPPING_BY_NORM)

    def is_stepped(self, param: Tensor) -> bool:
        grad = param.grad
        if isinstance(grad, ShardedGrad):
            return grad.shard.spent is not None and grad.shard.unreduced is None
        return grad is None

    def release(self) -> None:
        self.reducer.stop()
        super().release()

    def _replicate(self, params: Iterable[Tensor]) -> None:
        if not (new := {p for p in params if p not in self._replicated and p in self._names}):
            return
        self._replicated |= new
        kinds, sparse = defaultdict(list), set(sparse_parameters(self.module))
        for param in filter(new.__contains__, reversed(self._names)):
            if isinstance(param.grad, ShardedGrad):
                param.grad = param.grad.full_tensor()
            self.reducer.forget(param)
            if param in sparse:
                self.reducer.watch_sparse(param)
            else:
                kinds[param.dtype, param.device, param.requires_grad].append(param)
        for alike in kinds.values():
            self._fill(alike, functools.partial(OneLane, block=FP32.block, owner=None), self.group)
        for shard_set in list(self.shard_sets):
            shard_set.use(shard_set.engine)  # which has it ask for the placements again

    def _add(self, bucket: Bucket) -> None:
        if bucket.is_replicated:  # its weights never travel
            self.reducer.watch(bucket, self._names)
            return
        super()._add(bucket)
        # One gradient cannot be cut in two ways, as for Muon and for AdamW.
        self._replicate(filter(self.reducer.watches, bucket.members.values()))
        self.reducer.watch(bucket, self._names)

    def _remove(self, param: Tensor, undivided: bool) -> None:
        if param not in self._replicated or param not in self._names:
            self._replicated.discard(param)
            self.reducer.forget(param)
        super()._remove(param, undivided)


class Stage2Model(WithoutDdp):
    def __init__(self, engine: Zero2Engine) -> None:
        config = engine.config
        super().__init__(
            engine.module, engine.group, engine.inputs_to, config.shares_buffers_each_pass
        )
        self._engine, self._overlap, self._is_last_pass = engine, engine.overlap, True
        self._broadcast(self.module.named_parameters())
        self._broadcast(self.module.named_buffers() if config.shares_buffers else iter(()))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if (watcher := self._before_forward()) is None:
            outputs = super().forward(*args, **kwargs)
        else:
            with watcher:
                outputs = super().forward(*args, **kwargs)
        if self._overlap is not None:
            self._overlap.after_forward()
        return outputs

    @torch_private.eager
    def _before_forward(self) -> AbstractContextManager[object] | None:
        if self._overlap and self._overlap.before_forward(self.buffers_to_share):
            self._buffers_may_differ = False
        self._share_buffers(self._engine.reducer.enabled)
        with torch_private.without_overrides():  # it needs no weight's values
            return self._engine.before_forward()

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Backward passes inside keep whole local gradients: fewer bytes sent, more held."""
        reducer = self._engine.reducer
        enabled, reducer.enabled = reducer.enabled, False
        try:
            yield
        finally:
            reducer.enabled = enabled

    @property
    def require_backward_grad_sync(self) -> bool:
        """DDP's flag, by which nanoGPT marks its last micro-batch. Only that pass may step."""
        return self._is_last_pass

    @require_backward_grad_sync.setter
    def require_backward_grad_sync(self, is_last: bool) -> None:
        self._is_last_pass = is_last
        if stepper := self._engine.stepper:
            stepper.is_accumulating = not is_last

    def __getstate__(self) -> NoReturn:
        raise RuntimeError("A stage 2 model cannot be copied or pickled. Use its .module.")


def _step_count(shard_sets: Iterable[ShardSet], param: Tensor) -> Tensor | None:
    for shard_set in shard_sets:
        # As from a plain dict, since ours would wait for the GPU if the state is offloaded.
        count = dict.get(shard_set.optimizer.state.get(param, {}), "step")
        if count is not None:
            return torch.as_tensor(count, dtype=torch.int64, device=param.device)
    return None
