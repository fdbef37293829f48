"""Hooks that run when a parameter gets its gradient, and the stream on which they work."""

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from shardq8._compat import torch_private


def on_each_gradient(
    params: Iterable[Tensor], method: Callable[[Tensor], None]
) -> list[RemovableHandle]:
    """Hooks a method weakly, since a parameter must not keep a discarded wrapper at work."""

    bound: Any = method
    owner, function = weakref.ref(bound.__self__), bound.__func__  # quicker than a WeakMethod

    def hook(param: Tensor) -> None:
        if (alive := owner()) is not None:
            function(alive, param)

    handles = []
    for param in (each for each in params if each.is_floating_point() or each.is_complex()):
        trainable = param.requires_grad  # a frozen parameter may be unfrozen at any time
        handles.append(param.requires_grad_().register_post_accumulate_grad_hook(hook))
        param.requires_grad_(trainable)
    return handles


def move_last(handle: RemovableHandle) -> bool:
    """Puts a hook behind the others of its tensor. Returns whether it had to move."""
    hooks = handle.hooks_dict_ref()
    if hooks is None or next(reversed(hooks)) == handle.id:
        return False
    hooks[handle.id] = hooks.pop(handle.id)  # autograd does not see `move_to_end`
    return True


class HomeStream:
    """Keeps the hooks' work on one stream, whichever streams the model's branches run on.

    Autograd calls a parameter's hook on the stream that its forward pass used. A bucket mixes the
    gradients of several branches, and its buffers are made in one hook and freed in another.
    """

    def __init__(self) -> None:
        self._stream: torch.Stream | None = None

    def move_to_current(self, device: torch.device | None) -> None:
        """A model on the CPU has no device, and so no stream."""
        self._stream = None if device is None else torch.accelerator.current_stream(device)

    @property
    def is_current(self) -> bool:
        home = self._stream
        return home is None or home == torch_private.current_stream(home.device_index)

    def keep(self, tensor: Tensor | None) -> None:
        """Stops another stream from reusing the tensor's memory while this one still needs it."""
        is_dense = type(tensor) is Tensor and tensor.layout == torch.strided
        if is_dense and tensor is not None and self._stream is not None and not tensor.is_cpu:
            tensor.record_stream(self._stream)

    @contextlib.contextmanager
    def entered(self, is_awaited: bool) -> Iterator[None]:
        """Work inside follows the current stream's, which in turn waits for it if `is_awaited`."""
        if (home := self._stream) is None or self.is_current:
            yield
            return
        current = torch.accelerator.current_stream(home.device_index)
        home.wait_stream(current)
        try:
            with home:
                yield
        finally:
            if is_awaited:
                current.wait_stream(home)
