"""The hooks that gather a block for its own call, and the root unit for the outermost call."""

import functools
import inspect
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from shardq8._compat import fsdp_private, torch_private
from shardq8.parallel.fsdp.backward import Backward, MaxNorm
from shardq8.parallel.fsdp.calls import Call
from shardq8.parallel.fsdp.gathering import Gatherer
from shardq8.parallel.fsdp.sharding import Sharding
from shardq8.parallel.fsdp.tensors import owner_of
from shardq8.parallel.fsdp.units import Unit


class Forward:
    """Follows the calls of one model's modules, and gives each the whole weights that it needs."""

    def __init__(
        self, engine: object, sharding: Sharding, gatherer: Gatherer, backward: Backward
    ) -> None:
        self._engine = engine
        """The model holds the hooks, and through this they keep its engine alive."""
        self.split, self.backward = gatherer.split, backward
        self._sharding, self._gatherer = sharding, gatherer
        self._handles: weakref.WeakKeyDictionary[nn.Module, list[Any]] = weakref.WeakKeyDictionary()
        """An earlier model that is held here would keep its Trainer's optimizer state alive."""
        self._limited: set[nn.Module] = set()
        """These are the embeddings whose `max_norm` has its hook."""
        self._open_blocks: list[tuple[nn.Module, Call | None]] = []
        self._opener: int | None = None
        """The id of the outermost running module in no block, for which the root is gathered."""
        self._opener_depth = self._root_keepers = 0
        self.loans = 0
        """How many blocks of `gathered` are open."""

    def hook_modules(self, model: nn.Module) -> None:
        """Passes over the modules that it has hooked as part of an earlier model."""
        blocks, root = self._sharding.blocks, self.backward.root
        in_root = {weight.param for weight in root.weights} if root else set()
        for module in (each for each in model.modules() if each not in self._handles):
            has_root_weights = any(param in in_root for param in module.parameters())
            can_generate = hasattr(type(module), "generate")
            if module in blocks or module is model or has_root_weights or can_generate:
                self._hook(module)
        for module in (each for each in model.modules() if each not in self._limited):
            is_embedding = isinstance(module, nn.Embedding | nn.EmbeddingBag)
            if is_embedding and module.max_norm is not None and (weight := owner_of(module.weight)):
                self._limited.add(module)
                self.backward.max_norms.append(limit := MaxNorm(module, weight))  # type: ignore[arg-type]
                module.register_forward_pre_hook(_Hook(limit.note_lookup), with_kwargs=True)

    def _hook(self, module: nn.Module) -> None:
        is_block = module in self._sharding.blocks
        enter = _Hook(self._enter_block if is_block else self._enter)
        leave = _Hook(self._leave_block if is_block else self._leave)
        self._handles[module] = [
            module.register_forward_pre_hook(enter, prepend=True),
            module.register_forward_hook(leave, always_call=True),
        ]
        if inspect.isfunction(getattr(type(module), "generate", None)):
            vars(module).setdefault("generate", _Generate(module, self))

    def follow_model(self) -> None:
        if not self.loans:
            self._sharding.follow_model()

    @property
    def has_left_its_device(self) -> bool:
        """Whether all sharded weights have been moved since sharding, as by `.cpu()`."""
        units = self._sharding.units
        return bool(units) and not any(unit.is_on_device for unit in units)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Surrounds a call of the whole model, or a step of Lightning's."""
        try:
            with self.keeping_root():
                yield
        except torch.OutOfMemoryError:
            # Users catch this and go on. The ranks that did not run out would wait for ever.
            self.split.announce("a forward pass that runs out of memory")
            raise
        except RuntimeError as error:
            if "support saved tensor hooks" not in str(error):
                raise
            raise RuntimeError(
                "At stage 3, torch.func cannot differentiate inside a block. Pass blocks=... "
                "without the module that does that, or use torch.autograd.grad there."
            ) from error

    @contextmanager
    def keeping_root(self) -> Iterator[None]:
        """Opens a context in which the weights that are in no block are gathered only once."""
        depth, was_open = len(self._open_blocks), self._opener is not None
        self._root_keepers += 1
        try:
            yield
        finally:
            self._root_keepers -= 1
            # torch runs no hook for a KeyboardInterrupt.
            while len(self._open_blocks) > depth:
                self._leave_block(self._open_blocks[-1][0], None, None)
            if not was_open:
                self._close_root()

    # torch.compile traces these two, and finds nothing to do inside a running model. It would fail
    # if it came to a module that it is tracing by a second way, so they compare ids.
    def _enter(self, module: nn.Module, _: Any) -> None:
        if self._opener is None or self._opener == id(module):
            self._enter_opener(module)

    def _leave(self, module: nn.Module, *_: Any) -> None:
        if self._opener == id(module):
            self._leave_opener()

    @torch_private.eager
    def _enter_opener(self, module: nn.Module) -> None:
        if self._opener is None:
            self._begin_if_outermost()
            if (root := self.backward.root) is not None and _can_gather(root):
                Call(root, self._gatherer, self.backward)
            self._opener = id(module)
        self._opener_depth += 1

    def _begin_if_outermost(self) -> None:
        if self._opener is None and not self._open_blocks and not torch_private.in_backward():
            self.backward.recover()
            self.split.may_be_written = True
            self.follow_model()

    @torch_private.eager
    def _enter_block(self, module: nn.Module, _: Any) -> None:
        if (call := self._open_block(module)) is not None:
            call.save_weights_by_name()

    def _open_block(self, module: nn.Module) -> Call | None:
        self._begin_if_outermost()
        unit, call = self._sharding.blocks[module], None
        if _can_gather(unit):
            enclosing = [self._sharding.blocks[each] for each, _ in self._open_blocks]
            if torch_private.in_backward():  # a recomputation, whose backward pass comes next
                self.backward.begin()
                self._gatherer.hold_for_backward([*enclosing, unit])
            call = Call(unit, self._gatherer, self.backward, enclosing)
        self._open_blocks.append((module, call))
        return call

    @torch_private.eager
    def _leave_block(self, module: nn.Module, _: Any, output: Any) -> Any:
        if not self._open_blocks or self._open_blocks[-1][0] is not module:
            return None  # gathering it has raised
        if (call := self._open_blocks.pop()[1]) is not None:
            call.stop_saving_by_name()
            output = call.linked(output) if torch.is_grad_enabled() else output
            call.close()
            if not torch_private.in_backward():
                call.unit.wholes = None
        self._end_if_outermost()
        return output

    @torch_private.eager
    def _leave_opener(self) -> None:
        self._opener_depth -= 1
        if not self._opener_depth:
            self._close_root()

    def _close_root(self) -> None:
        """Puts the root's sharded parameters back, even into a module that is still running."""
        self._opener, self._opener_depth = None, 0
        if (root := self.backward.root) is not None:
            root.close_calls()
            # Autograd holds what backward needs anyway, and further passes then share that copy.
            if not (self._root_keepers or torch.is_grad_enabled()):
                root.wholes = None
        self._end_if_outermost()

    def _end_if_outermost(self) -> None:
        if self._opener is None and not self._open_blocks:
            self.split.streams.free_last_gather()
            if not torch_private.in_backward():
                self.split.wait_for_copies()

    @contextmanager
    def recomputing(self, block: nn.Module) -> Iterator[None]:
        """Gives the block its whole weights again, since its hooks do not run a second time."""
        if block in self._sharding.blocks:
            self._open_block(block)
        try:
            yield
        finally:
            self._leave_block(block, None, None)

    def reshard(self) -> None:
        """Leaves only sharded parameters in the modules, and keeps no gathered weights."""
        self.backward.recover()
        self._close_root()
        for unit in self._sharding.units:
            unit.close_calls()
            unit.wholes = None

    @contextmanager
    def without_hooks(self, module: nn.Module) -> Iterator[None]:
        """Takes our hooks off a module for a while, so that it can be copied and pickled."""
        self.reshard()
        self.follow_model()
        hooked = [each for each in module.modules() if each in self._handles]
        for each in hooked:
            for handle in self._handles.pop(each):
                handle.remove()
            if isinstance(vars(each).get("generate"), _Generate):
                del vars(each)["generate"]
        self.loans += 1
        try:
            yield
        finally:
            self.loans -= 1
            self.reshard()
            for each in hooked:
                self._hook(each)


def _can_gather(unit: Unit) -> bool:
    """Whether the unit can be gathered as one. If not, each weight is gathered where it is used."""
    return unit.call is None and unit.is_on_device and not fsdp_private.in_func_transform()


class _Hook:
    """Calls one of our methods as a module's hook. A copy of the module gets an idle hook."""

    def __init__(self, method: Callable[..., Any]) -> None:
        self._method = method

    def __call__(self, *args: Any) -> Any:
        return self._method(*args)

    def __reduce__(self) -> Any:
        return functools.partial, (_idle_hook,)


def _idle_hook(*_: Any) -> None:
    """Does nothing, since each weight of a deep copy is gathered where it is used."""


class _Generate:
    """Stands in for a module's `generate`, which may take more passes on some ranks than others."""

    def __init__(self, module: Any, forward: Forward) -> None:
        functools.update_wrapper(self, module.generate)
        self._module, self._generate, self._forward = module, module.generate, forward

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        itinerary = self._forward.split.itinerary
        with self._forward.keeping_root(), itinerary.serving_afterwards("generate()"):
            return self._generate(*args, **kwargs)

    def __reduce__(self) -> Any:
        return functools.partial, (type(self._module).generate, self._module)
