"""The modules that `shard` returns. Each has `.module` and `no_sync()`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch import nn
from torch.autograd.graph import get_gradient_edge
from torch.nn.parallel import DistributedDataParallel

from shardq8._compat import old_pickles, torch_private
from shardq8.comm.group import device_of
from shardq8.parallel.broadcast import BROADCAST_BYTES, broadcast_tensors
from shardq8.parallel.engine import ModelEngine
from shardq8.parallel.gradient_order import GradientOrder
from shardq8.parallel.zero2.engine import Zero2Engine
from shardq8.parallel.zero2.in_backward import NO_LOSS_SCALING
from shardq8.parallel.zero2.late_uses import UseWatcher

_HOOKS = ("_default_hook", "_registered_hook", "_order")  # a copy of DDP has none


class _EvenInputs:
    def join(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError(
            "Every rank must take every step, since each updates its part of the weights, so "
            "join() cannot work. Give the ranks equally many batches, as DistributedSampler does."
        )

    join_hook = join


class LocalModel(_EvenInputs, nn.DataParallel[nn.Module]):
    """Stage 1 in a single process, where there is nothing to reduce.

    Libraries unwrap a model only if its class is one of torch's wrappers. A DataParallel without
    devices just calls its module, so this is one.
    """

    device_ids = []  # noqa: RUF012

    def __init__(self, module: nn.Module, inputs_to: torch.device | None) -> None:
        nn.Module.__init__(self)  # DataParallel's constructor would take every GPU
        self.module, self._inputs_to = module, inputs_to

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(old_pickles.completed("LocalModel", state))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._inputs_to is not None:
            args, kwargs = torch_private.moved_as_by_ddp((args, kwargs), self._inputs_to)
        return self.module(*args, **kwargs)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        yield


class Stage1Model(_EvenInputs, DistributedDataParallel):
    """DDP that follows parameters as they are frozen, unfrozen, cast, moved or replaced.

    Plain DDP reduces only the parameters that it was built with, as they were then. Any other would
    be stepped on one rank's gradient, and the all-gather would hide that.
    """

    _order: GradientOrder | None

    def __init__(
        self,
        module: nn.Module,
        default_hook: Callable[..., Any] | None,
        order: Sequence[str] = (),
        **options: Any,
    ) -> None:
        """`default_hook` reduces the gradients unless the user registers a comm hook.

        `order` is an earlier `gradient_order`, which DDP then need not learn.
        """
        vars(self)["_order"] = GradientOrder(module, order)
        super().__init__(module, **options)
        if order:
            torch_private.fix_ddp_buckets_in_order(self)
        elif self.find_unused_parameters or self.static_graph or self.process_group.size() < 3:
            self._order = None
        self._default_hook = default_hook
        self._options = {k: v for k, v in options.items() if k != "process_group"}
        self._reduced = _accumulators(module)
        self._registered_hook: tuple[Any, Callable[..., Any]] | None = None

    def _build_params_for_reducer(self) -> Any:
        params, are_sparse = super()._build_params_for_reducer()
        names = self._order.names if self._order else ()
        places = {self.module.get_parameter(name): place for place, name in enumerate(names)}
        pairs = sorted(zip(params, are_sparse, strict=True), key=lambda p: places.get(p[0], 0))
        return [param for param, _ in pairs], [is_sparse for _, is_sparse in pairs]

    @property
    def gradient_order(self) -> list[str]:
        """The parameters' names, if their order affects the sums and is known by now."""
        return list(self._order.names) if self._order else []

    def resume_in_order(self, names: Sequence[str]) -> None:
        """Call it on every rank. An order that was learnt for other parameters is passed over."""
        ignored = torch_private.names_ignored_by_ddp(self.module)
        trainable = {name for name, p in self.module.named_parameters() if p.requires_grad}
        if self._order and names and sorted(names) == sorted(trainable - ignored):
            self._rebuild(names)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_reduced": {}, **dict.fromkeys(_HOOKS)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(old_pickles.completed("Stage1Model", state))
        self._reduced = _accumulators(self.module)

    def register_comm_hook(self, state: Any, hook: Callable[..., Any]) -> None:
        super().register_comm_hook(state, hook)
        self._registered_hook = state, hook

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._default_hook and not self._registered_hook:
            self._use_default_hook()
        if torch.is_grad_enabled():
            self._follow_parameters()
        return super().forward(*args, **kwargs)

    @torch_private.eager
    def _use_default_hook(self) -> None:
        hook, self._default_hook = self._default_hook, None
        assert hook is not None
        self.register_comm_hook(None, hook)

    @torch_private.eager
    def _follow_parameters(self) -> None:
        trainable = _accumulators(self.module)
        if trainable and trainable != self._reduced:
            unfrozen = not trainable.items() <= self._reduced.items()
            del trainable
            if unfrozen or not self.find_unused_parameters:
                self._rebuild()
        if self._order:
            self._order.before_forward(self.require_backward_grad_sync)

    def _rebuild(self, order: Sequence[str] = ()) -> None:
        # nn.Module's constructor would drop the user's hooks, and DDP's would end no_sync().
        kept = {key: value for key, value in vars(self).items() if key in vars(nn.Module())}
        kept["require_backward_grad_sync"] = self.require_backward_grad_sync
        hook, options = self._registered_hook, self._options | {"init_sync": False}
        self.remove_hooks()
        # A node keeps the shape that its parameter had, for as long as anything holds it.
        del self._reduced, self.reducer, self.logger
        default_hook, group = self._default_hook, self.process_group
        Stage1Model.__init__(self, self.module, default_hook, order, process_group=group, **options)
        vars(self).update(kept)
        if hook:
            self.register_comm_hook(*hook)

    def remove_hooks(self) -> None:
        torch_private.remove_ddp_hooks(self)
        if self._order:
            self._order.stop()


def _accumulators(module: nn.Module) -> dict[object, torch.Size]:
    """The autograd nodes that DDP hooks. A parameter gets a new one when it is cast or moved."""
    params = (param for param in module.parameters() if param.requires_grad)
    with torch.inference_mode(False):
        return {get_gradient_edge(param).node: param.shape for param in params}


class WithoutDdp(LocalModel):
    """Does what DDP does for buffers: each pass starts with those of rank 0."""

    def __init__(self, engine: ModelEngine, inputs_to: torch.device | None, shares: bool) -> None:
        super().__init__(engine.module, inputs_to)
        self._group, self._shares_buffers = engine.group, shares
        self._buffers_may_differ = False

    def _share_buffers(self, will_reduce: bool) -> None:
        if self._shares_buffers and self._buffers_may_differ:
            self._broadcast(self.module.named_buffers())
        self._buffers_may_differ = torch.is_grad_enabled() and will_reduce

    def _broadcast(self, named: Iterator[tuple[str, torch.Tensor]]) -> None:
        ignored = torch_private.names_ignored_by_ddp(self.module)
        tensors = (tensor for name, tensor in named if name not in ignored)
        broadcast_tensors(tensors, self._group, BROADCAST_BYTES)


class Stage2Model(WithoutDdp):
    def __init__(
        self,
        engine: Zero2Engine,
        inputs_to: torch.device | None,
        share_buffers: bool,
        each_pass: bool,
    ) -> None:
        super().__init__(engine, inputs_to, share_buffers and each_pass)
        self._engine, self._is_last_pass = engine, True
        self._broadcast(self.module.named_parameters())
        self._broadcast(self.module.named_buffers() if share_buffers else iter(()))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if (watcher := self._before_forward()) is None:
            return super().forward(*args, **kwargs)
        with watcher:
            return super().forward(*args, **kwargs)

    @torch_private.eager
    def _before_forward(self) -> UseWatcher | None:
        self._share_buffers(self._engine.reducer.enabled)
        if self._engine.stepper:
            self._engine.stepper.note_forward(self._engine.reducer.has_unobserved)
        if not torch.is_grad_enabled():
            return None
        self._engine.before_forward()
        if self._engine.stepper is None:
            return None
        kind = (device_of(self.module) or torch.device("cpu")).type
        if torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) == torch.float16:
            raise RuntimeError(NO_LOSS_SCALING)
        return self._engine.stepper.uses if self._engine.reducer.has_unobserved else None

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


def unwrapped(model: nn.Module) -> nn.Module:
    """The user's own module, whose names a checkpoint uses."""
    model = torch_private.uncompiled(model)
    if isinstance(model, LocalModel | DistributedDataParallel):
        return unwrapped(model.module)
    return model
