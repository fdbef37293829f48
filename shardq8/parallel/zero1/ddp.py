"""DDP as stage 1 uses it: it follows changes of the parameters, and resumes with the same bits."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

from shardq8._compat import old_pickles, torch_private
from shardq8.parallel.hooks import on_each_gradient
from shardq8.parallel.overlap.overlap import Overlap
from shardq8.parallel.wrappers import EvenInputs, shared_buffers

_HOOKS = (
    "_default_hook",
    "_registered_hook",
    "_order",
    "before_reducing",
    "overlap",
)  # a copy of DDP has none


class GradientOrder:
    """The order in which DDP fills its buckets, which decides how three or more ranks' sums round.

    DDP learns it from its first backward pass, which it reduces in another order. A resumed run
    would do that again in the middle, and so leave the bits of the run that never stopped.
    """

    def __init__(self, module: nn.Module, known: Sequence[str] = ()) -> None:
        self._names: dict[Tensor, str] = {param: name for name, param in module.named_parameters()}
        self.names = list(known)
        """The parameters' names, as their gradients came in the first pass that was reduced."""
        self._is_known = bool(known)
        self._handles: list[RemovableHandle] = []

    def before_forward(self, will_reduce: bool) -> None:
        if self._is_known:
            return
        self.stop()
        self._is_known = bool(self.names)
        if will_reduce and not self._is_known:
            trainable = (param for param in self._names if param.requires_grad)
            self._handles = on_each_gradient(trainable, self._note)

    def _note(self, param: Tensor) -> None:
        self.names.append(self._names[param])

    def stop(self) -> None:
        while self._handles:
            self._handles.pop().remove()


class Stage1Model(EvenInputs, DistributedDataParallel):
    """DDP that follows parameters as they are frozen, unfrozen, cast, moved or replaced.

    Plain DDP reduces only the parameters that it was built with, as they were then. Any other would
    be stepped on one rank's gradient, and the all-gather would hide that.
    """

    _order: GradientOrder | None
    before_reducing: Callable[[], None] | None = None
    overlap: Overlap | None = None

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
    def require_forward_param_sync(self) -> bool:
        """DDP sets this whenever it prepares to reduce, and so does Lightning's manual_backward."""
        return vars(self)["require_forward_param_sync"]

    @require_forward_param_sync.setter
    @torch_private.eager
    def require_forward_param_sync(self, will_reduce: bool) -> None:
        vars(self)["require_forward_param_sync"] = will_reduce
        if will_reduce and self.before_reducing:
            self.before_reducing()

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
        if self.overlap is None:
            if torch.is_grad_enabled():
                self._follow_parameters()
            return super().forward(*args, **kwargs)
        self._before_overlapped_forward(self.overlap)
        outputs = super().forward(*args, **kwargs)
        self.overlap.after_forward()
        return outputs

    def buffers_to_share(self) -> list[Tensor]:
        """Returns the buffers that the next forward pass will broadcast."""
        return shared_buffers(self.module) if self.will_sync_module_buffers() else []

    @torch_private.eager
    def _before_overlapped_forward(self, overlap: Overlap) -> None:
        if torch.is_grad_enabled():
            with torch_private.without_overrides():  # it needs no weight's values
                self._follow_parameters()
        if overlap.before_forward(self.buffers_to_share):
            self.require_forward_param_sync = False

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


class GradientGuard:
    """Looks at the gradients after each backward pass.

    It notes whether DDP has reduced them. It also makes `gradient_as_bucket_view`, which we turn
    on, safe for any code: DDP hands out its own view as `p.grad`, so `p.grad.data = ...` would cut
    it off from its bucket and spoil every later gradient. Users get an alias instead.
    """

    def __init__(self, model: Stage1Model) -> None:
        self.unreduced: set[Tensor] = set()
        """The parameters whose latest gradient came in a pass that DDP took no part in."""
        self._params, self._queued_for = list(model.parameters()), -1
        self._has_views, self._will_reduce = model.gradient_as_bucket_view, False
        self._hooks = on_each_gradient(self._params, self._on_gradient)
        model.before_reducing = self._expect_reduction

    def stop(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _expect_reduction(self) -> None:
        self._will_reduce = True

    def _on_gradient(self, param: Tensor) -> None:
        if not self._will_reduce:
            self.unreduced.add(param)
        if self._queued_for != (current := torch_private.backward_id()):
            self._queued_for = current
            # Queued twice, to come after DDP's own callback.
            torch_private.after_backward(lambda: torch_private.after_backward(self._after_pass))

    def _after_pass(self) -> None:
        if self._will_reduce:
            self._will_reduce = False
            self.unreduced.clear()
        for param in self._params if self._has_views else ():
            if (grad := param.grad) is not None and not grad.requires_grad:
                param.grad = grad.detach()
