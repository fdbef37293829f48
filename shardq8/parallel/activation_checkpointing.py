"""`activation_checkpointing=True`: each block keeps only its inputs, and runs again in backward.

A block gets another `forward` and no wrapper, so its class and the names of its weights stay.
"""

import functools
import random
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from types import ModuleType
from typing import Any, Protocol

import numpy
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from shardq8._compat import torch_private
from shardq8._text import printable
from shardq8.config import Config
from shardq8.parallel.blocks import find_blocks

_CONTAINERS = (dict, list, OrderedDict, defaultdict)
_DEPTH = 7  # which reaches the states in the layers of an encoder-decoder's cache


class WeightKeeper(Protocol):
    """What a recomputation needs of the model's engine, whose module imports this one."""

    def recomputing(self, block: nn.Module) -> AbstractContextManager[None]: ...

    def parameter_for(self, weight: Tensor) -> Tensor: ...


def named_blocks(model: nn.Module, config: Config) -> dict[str, nn.Module]:
    """Returns the blocks to recompute, if the option is on. It raises if there are none."""
    if not config.activation_checkpointing:
        return {}
    model = torch_private.uncompiled(model)
    if not (blocks := set(find_blocks(model, config.blocks))):
        raise ValueError(
            "activation_checkpointing=True finds no block in this model: no repeated or chosen "
            "layer with weights that only it has. Name the modules to recompute with blocks=..."
        )
    return {name: module for name, module in model.named_modules() if module in blocks}


class CheckpointedForward:
    """Takes the place of a block's `forward` from its construction until `remove`."""

    def __init__(self, name: str, block: nn.Module, engine: WeightKeeper) -> None:
        functools.update_wrapper(self, block.forward, updated=())
        self.name, self.block, self.forward = name, block, block.forward
        self._engine = weakref.ref(engine)  # a job ends when its user drops the wrapped model
        # torch ends the second run at the last saved tensor, which RReLU saves before filling it.
        self._stops_early = not any(isinstance(each, nn.RReLU) for each in block.modules())
        self._was_attribute = "forward" in vars(block)
        vars(block)["forward"] = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # transformers may have been asked to checkpoint this layer too, as TRL does by default.
        is_doubled = self.block.training and getattr(self.block, "gradient_checkpointing", False)
        if is_doubled or not torch.is_grad_enabled() or (engine := self._engine()) is None:
            return self.forward(*args, **kwargs)
        # torch restores the random state only of the devices that it finds in positional arguments.
        call, values = _Call(self, engine, list(kwargs)), (*args, *kwargs.values())
        return checkpoint(call, *values, use_reentrant=False, early_stop=self._stops_early)

    def remove(self) -> None:
        if vars(self.block).get("forward") is self:
            del vars(self.block)["forward"]
            if self._was_attribute:
                vars(self.block)["forward"] = self.forward

    def __reduce__(self) -> Any:
        """A copy of the block belongs to no engine, and gets the plain method."""
        return functools.partial, (self.forward,)


class _Call:
    """One call of a block, which torch runs in the forward pass and then again in backward."""

    def __init__(
        self, checkpointed: CheckpointedForward, engine: WeightKeeper, keywords: Sequence[str]
    ) -> None:
        self._checkpointed, self._engine, self._keywords = checkpointed, engine, keywords
        self._before: _Snapshot | None = None

    def __call__(self, *values: Any) -> Any:
        if torch.compiler.is_compiling():  # the compiler then recomputes from its own graph
            return self._forward(values)
        block, engine = self._checkpointed.block, self._engine
        if self._before is not None:
            with self._before.restored(), engine.recomputing(block):
                return self._forward(values)
        self._before, versions = _Snapshot(block, values, engine), _versions(values)
        output = self._forward(values)
        if _versions(values) != versions:
            raise RuntimeError(
                f"The block {printable(self._checkpointed.name)} changes its input in place, so "
                "activation_checkpointing cannot run it again. Write `x = x + y` for `x += y` or "
                "set inplace=False there, or choose other blocks with blocks=..."
            )
        return output

    def _forward(self, values: Sequence[Any]) -> Any:
        count = len(values) - len(self._keywords)
        kwargs = dict(zip(self._keywords, values[count:], strict=True))
        return self._checkpointed.forward(*values[:count], **kwargs)


def _versions(values: Iterable[Any]) -> list[int]:
    tensors = (value for value in values if type(value) is Tensor and not value.is_inference())
    return list(map(torch_private.version, tensors))


class _Snapshot:
    """The state that a block's forward pass began with, apart from the values of its weights.

    The second run must see that state and leave no trace. Otherwise it would count a batch twice
    in BatchNorm's statistics, or add its keys to a transformer's cache a second time.
    """

    def __init__(self, block: nn.Module, arguments: Iterable[Any], engine: WeightKeeper) -> None:
        self._random = _random_states()
        self._saved: dict[int, tuple[Any, Any]] = {}
        """By its id, each dict or list with a shallow copy of it."""
        self._cloned: list[tuple[Any, Any, Tensor]] = []
        """The tensors of which each run gets a new copy, after their container and key."""
        for module in block.modules():
            attributes, buffers = vars(module), torch_private.buffers_in(module)
            for container in (attributes, *attributes.values()):
                if type(container) in _CONTAINERS:
                    self._save_without_graphs(container, engine)
            for name, buffer in buffers.items():
                if buffer is not None and _may_change(buffer):
                    self._cloned.append((buffers, name, _detached(buffer.clone())))
        for argument in arguments:
            self._save_all_in(argument, _DEPTH)

    def _save(self, container: Any) -> Any:
        self._saved[id(container)] = container, (copy := container.copy())
        return copy

    def _save_without_graphs(self, container: Any, engine: WeightKeeper) -> None:
        """Holds neither gathered weights, nor a last step's graph with its own snapshots in it."""
        copy = self._save(container)
        for key, value in container.items() if isinstance(copy, dict) else enumerate(container):
            if issubclass(type(value), nn.Parameter):  # whose isinstance is slow
                copy[key] = engine.parameter_for(value)
            elif type(value) is Tensor and value.grad_fn is not None:
                copy[key] = _detached(value)
                self._cloned.append((container, key, copy[key]))

    def _save_all_in(self, value: Any, depth: int) -> None:
        if not depth or id(value) in self._saved or isinstance(value, Tensor | ModuleType):
            return
        if type(value) in _CONTAINERS:
            self._save(value)
        if isinstance(value, dict | list | tuple):
            for item in value.values() if isinstance(value, dict) else value:
                self._save_all_in(item, depth - 1)
        elif hasattr(value, "__dict__") and not callable(value):
            self._save_all_in(vars(value), depth - 1)

    @contextmanager
    def restored(self) -> Iterator[None]:
        now = [(container, container.copy()) for container, _ in self._saved.values()]
        random_now = _random_states()
        try:
            _put_back(self._saved.values(), self._random)
            for container, key, tensor in self._cloned:
                container[key] = tensor.clone()  # a retained graph may run the block a third time
            yield
        finally:
            _put_back(now, random_now)


def _may_change(buffer: Tensor) -> bool:
    """Matrices of integers or bytes are masks and quantised weights, which are large and fixed."""
    return buffer.dim() < 2 or (buffer.is_floating_point() and buffer.itemsize > 1)


def _detached(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_(tensor.requires_grad)


def _random_states() -> tuple[Any, Any]:
    """Returns those of Python and NumPy. torch restores its own."""
    return random.getstate(), numpy.random.get_state()


def _put_back(contents: Iterable[tuple[Any, Any]], random_states: tuple[Any, Any]) -> None:
    random.setstate(random_states[0])
    numpy.random.set_state(random_states[1])
    for container, saved in contents:
        if isinstance(container, list):
            container[:] = saved
        elif container or saved:
            if list(container) != list(saved):  # hooks run in the order of their keys
                container.clear()
            container.update(saved)
