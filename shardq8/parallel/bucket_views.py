import weakref
from collections.abc import Iterable

from torch import Tensor

from shardq8._compat import torch_private
from shardq8.parallel.hooks import on_each_gradient


class BucketViewGuard:
    """Makes DDP's `gradient_as_bucket_view`, which we turn on, safe for any code.

    DDP hands out its own view as `p.grad`, so `p.grad.data = ...` would cut it off from its bucket
    and spoil every later gradient. After each backward pass, users get an alias instead.
    """

    def __init__(self, params: Iterable[Tensor]) -> None:
        self._params, self._queued_for = list(params), -1
        self._hooks = on_each_gradient(self._params, weakref.WeakMethod(self._on_gradient))

    def stop(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _on_gradient(self, _: Tensor) -> None:
        if self._queued_for != (current := torch_private.backward_id()):
            self._queued_for = current
            # Queued twice, to come after DDP's own callback.
            torch_private.after_backward(lambda: torch_private.after_backward(self._swap))

    def _swap(self) -> None:
        for param in self._params:
            if (grad := param.grad) is not None and not grad.requires_grad:
                param.grad = grad.detach()
