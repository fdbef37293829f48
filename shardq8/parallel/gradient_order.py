"""The order in which DDP fills its buckets, which decides how three or more ranks' sums round.

DDP learns it from its first backward pass, which it reduces in another order. A resumed run would
do that again in the middle, and so leave the bits of the run that never stopped.
"""

import weakref
from collections.abc import Sequence

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from shardq8.parallel.hooks import on_each_gradient


class GradientOrder:
    def __init__(self, module: nn.Module, known: Sequence[str] = ()) -> None:
        self._names: dict[Tensor, str] = {param: name for name, param in module.named_parameters()}
        self.names = list(known)
        """Of the parameters, as their gradients came in the first pass that was reduced."""
        self._is_known = bool(known)
        self._handles: list[RemovableHandle] = []

    def before_forward(self, will_reduce: bool) -> None:
        if self._is_known:
            return
        self.stop()
        self._is_known = bool(self.names)
        if will_reduce and not self._is_known:
            trainable = (param for param in self._names if param.requires_grad)
            self._handles = on_each_gradient(trainable, weakref.WeakMethod(self._note))

    def _note(self, param: Tensor) -> None:
        self.names.append(self._names[param])

    def stop(self) -> None:
        while self._handles:
            self._handles.pop().remove()
