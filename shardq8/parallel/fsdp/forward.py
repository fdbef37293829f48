"""The hooks on the user's modules, which gather a unit for the length of a forward pass."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import nn

from shardq8._compat import fsdp_private, torch_private
from shardq8.parallel.fsdp.backward import Backward
from shardq8.parallel.fsdp.calls import Call
from shardq8.parallel.fsdp.gathering import Gatherer
from shardq8.parallel.fsdp.rows import RowSplit
from shardq8.parallel.fsdp.units import Unit


def _no_hook(*_: Any) -> None:
    """What a deep copy of a module has in place of our hooks. Its weights gather themselves."""


class Hook:
    def __init__(self, method: Callable[..., Any]) -> None:
        self._method = method

    def __call__(self, *args: Any) -> Any:
        return self._method(*args)

    def __reduce__(self) -> Any:
        return functools.partial, (_no_hook,)


class _Generate:
    """Stands in for a module's `generate`, which may take more passes on some ranks than others."""

    def __init__(self, module: nn.Module, forward: "Forward") -> None:
        functools.update_wrapper(self, module.generate)  # type: ignore[arg-type]
        self._module, self._generate, self._forward = module, module.generate, forward

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self._forward.keeping_root(), self._forward.uneven("generate()"):
            return self._generate(*args, **kwargs)  # type: ignore[operator]

    def __reduce__(self) -> Any:
        return functools.partial, (type(self._module).generate, self._module)  # type: ignore[attr-defined]


class Forward:
    def __init__(
        self,
        split: RowSplit,
        streams: fsdp_private.Streams,
        gatherer: Gatherer,
        backward: Backward,
        before_outermost: Callable[[], None],
    ) -> None:
        self._split, self._streams = split, streams
        self._gatherer, self._backward, self._before_outermost = (
            gatherer,
            backward,
            before_outermost,
        )
        self.blocks: dict[nn.Module, Unit] = {}
        self._open_blocks: list[tuple[nn.Module, Call | None]] = []
        self._opener: nn.Module | None = None
        """The outermost running module that is in no block. The root unit is gathered for it."""
        self._opener_depth = self._root_keepers = 0
        self._handles: dict[nn.Module, list[Any]] = {}

    def hook(self, module: nn.Module) -> None:
        is_block = module in self.blocks
        enter, leave = (
            (self._enter_block, self._leave_block) if is_block else (self._enter, self._leave)
        )
        self._handles[module] = [
            module.register_forward_pre_hook(Hook(enter), prepend=True),
            module.register_forward_hook(Hook(leave), always_call=True),
        ]
        if inspect.isfunction(getattr(type(module), "generate", None)):
            vars(module).setdefault("generate", _Generate(module, self))

    def unhook(self, module: nn.Module) -> bool:
        """Returns whether the module had hooks."""
        for handle in (handles := self._handles.pop(module, [])):
            handle.remove()
        if isinstance(vars(module).get("generate"), _Generate):
            del vars(module)["generate"]
        return bool(handles)

    # torch.compile traces these two, and finds nothing to do inside a running model.
    def _enter(self, module: nn.Module, _: Any) -> None:
        if self._opener is None or self._opener is module:
            self._open_root(module)

    def _leave(self, module: nn.Module, *_: Any) -> None:
        if self._opener is module:
            self._close_root()

    def _begin_if_outermost(self) -> None:
        if self._opener is None and not self._open_blocks and not torch_private.in_backward():
            self._backward.recover()
            self._split.may_be_written = True
            self._before_outermost()

    def _end_if_outermost(self) -> None:
        if self._opener is None and not self._open_blocks:
            self._streams.free_last_gather()

    def _can_gather(self, unit: Unit) -> bool:
        """Otherwise each weight is gathered by itself, where it is used."""
        return unit.call is None and unit.is_at_home and not fsdp_private.in_func_transform()

    @torch_private.eager
    def _open_root(self, module: nn.Module) -> None:
        if self._opener is None:
            self._begin_if_outermost()
            if (root := self._backward.root) is not None and self._can_gather(root):
                Call(root, self._gatherer, self._backward)
            self._opener = module
        self._opener_depth += 1

    @torch_private.eager
    def _close_root(self) -> None:
        self._opener_depth -= 1
        if not self._opener_depth:
            self.close_root_now()

    def close_root_now(self) -> None:
        """A module that is still running then has sharded weights, until it calls a submodule."""
        self._opener, self._opener_depth = None, 0
        if (root := self._backward.root) is not None:
            root.close_calls()
            # Autograd holds what backward needs anyway, and further passes then share that copy.
            if not (self._root_keepers or torch.is_grad_enabled()):
                root.wholes = None
        self._end_if_outermost()

    @torch_private.eager
    def _enter_block(self, module: nn.Module, _: Any) -> None:
        self._begin_if_outermost()
        unit, call = self.blocks[module], None
        if self._can_gather(unit):
            enclosing = [self.blocks[each] for each, _ in self._open_blocks]
            if torch_private.in_backward():  # a recomputation, whose backward pass comes next
                self._backward.begin()
                self._gatherer.hold_for_backward([*enclosing, unit])
            call = Call(unit, self._gatherer, self._backward, enclosing)
            call.save_weights_by_name()
        self._open_blocks.append((module, call))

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

    @contextmanager
    def keeping_root(self) -> Iterator[None]:
        """Inside, the weights that are in no block are gathered only once."""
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
                self.close_root_now()

    def uneven(self, description: str) -> AbstractContextManager[None]:
        """Inside, the ranks may run different blocks, and more or fewer of them."""
        return self._split.itinerary.serving_afterwards(description)

    def serve_the_others(self, description: str) -> None:
        """Takes part in the other ranks' gathers until all have come here."""
        self._split.itinerary.serve_until_all_are_here(description, depth=0)
