"""Finds the weights that a backward pass may still need after their gradient has come.

Autograd delivers a gradient once all uses in its graph are done. It knows nothing of a use that
is detached, or that runs without gradients, as under reentrant activation checkpointing.
"""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


class UseWatcher(TorchFunctionMode):
    """Counts the uses of each weight. It slows operations, so only the first pass is watched."""

    def __init__(self) -> None:
        super().__init__()
        self._uses: Counter[int] = Counter()
        self._hidden: set[int] = set()

    @property
    def has_seen_any(self) -> bool:
        return bool(self._uses)

    def has_hidden_use(self, param: Tensor) -> bool:
        return id(param) in self._hidden

    def may_be_needed_late(self, param: Tensor) -> bool:
        return id(param) in self._hidden and self._uses[id(param)] > 1

    def clear(self) -> None:
        self._uses.clear()
        self._hidden.clear()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if not torch.compiler.is_compiling():
            self._note(getattr(func, "__name__", ""), [*args, *(kwargs or {}).values()], result)
        return result

    def _note(self, name: str, inputs: list[Any], result: Any) -> None:
        outputs = list(_tensors(result))
        # These take only a shape, a dtype or a device from a tensor.
        if not outputs or name.startswith("new_") or name.endswith("_like"):
            return
        read = inputs[:1] if name == "to" or name.endswith("_as") else inputs
        is_hidden = not (torch.is_grad_enabled() and any(each.requires_grad for each in outputs))
        for tensor in _tensors(read):
            if isinstance(tensor, torch.nn.Parameter) and tensor is not result:
                self._uses[id(tensor)] += 1
                if is_hidden:
                    self._hidden.add(id(tensor))


def _tensors(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for each in value:
            yield from _tensors(each)
