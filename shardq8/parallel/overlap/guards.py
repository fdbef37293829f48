"""Makes the first use of a weight wait for its arrival. Nothing of it is left in the model after.

There are three guards, for three ways to a weight:

a torch function      the parameter's class is `Arriving`
`module.weight`       the module's table waits, since a C++ extension passes the class by
a compiled module     its call waits and lifts the others, which torch.compile must never see
"""

import atexit
import contextlib
import functools
import os
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from shardq8._compat import compile_private, module_private, torch_private
from shardq8.parallel import functions
from shardq8.parallel.overlap.arrivals import Arrival
from shardq8.parallel.overlap.weights import AwaitedWeight

_raised: "weakref.WeakKeyDictionary[Guards, None]" = weakref.WeakKeyDictionary()


class Arriving(nn.Parameter):
    """A parameter whose new values are on their way."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not _OURS.issuperset(types):  # another subclass would turn the call down
            for guards in list(_raised):
                guards.lift(functions.tensors_in((args, kwargs)))
            return func(*args, **kwargs or {})
        if _needs_values(func):
            _wait_for_weights_in((args, kwargs))
        with torch_private.without_overrides():
            return func(*args, **kwargs or {})

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        lift_all()
        return nn.Parameter.__deepcopy__(self, memo)

    def as_subclass(self, cls: Any) -> Any:
        lift_all()  # torch asks no subclass about this method
        return Tensor.as_subclass(self, cls)

    def __repr__(self) -> str:  # type: ignore[override]
        lift_all()
        return nn.Parameter.__repr__(self)


_OURS = {Arriving, Tensor}


@functools.cache
def _needs_values(function: Any) -> bool:
    name = functions.name_of(function)
    is_about_gradients = name.endswith((" grad", "requires_grad", "requires_grad_", "_hook"))
    return not is_about_gradients and functions.needs(function) is not functions.Needs.FACTS


class _WaitingTable(dict[str, Any]):
    """Stands in for the dict in which a module keeps its own parameters."""

    def __init__(self, module: nn.Module, guards: "Guards") -> None:
        self._module, self._guards = module, guards
        self._original = module_private.parameter_table(module)
        super().__init__(self._original)
        module_private.set_parameter_table(module, self)

    def __getitem__(self, name: str) -> Any:
        param = super().__getitem__(name)
        # torch's fused inference layers would turn down a subclass, and give other bits.
        self._guards.before_use(
            param, blocks=not (self._module.training or torch.is_grad_enabled())
        )
        return param

    def __reduce_ex__(self, protocol: Any) -> Any:
        return dict, (), None, None, iter(self.items())

    def remove(self) -> None:
        if module_private.parameter_table(self._module) is self:
            self._original.clear()
            self._original.update(self)
            module_private.set_parameter_table(self._module, self._original)


class _WaitingCall:
    """Stands in for the call of a compiled module, once."""

    def __init__(self, module: nn.Module, guards: "Guards") -> None:
        self._module, self._guards = module, guards
        self._original = compile_private.replace_call(module, self)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._lift()
        try:
            return compile_private.call(self._module, *args, **kwargs)
        finally:
            self._guards.is_in_compiled_module = False

    @torch_private.eager
    def _lift(self) -> None:
        self.remove()
        self._guards.lift(self._module.parameters())
        self._guards.is_in_compiled_module = True

    def remove(self) -> None:
        compile_private.restore_call(self._module, self, self._original)


class Guards:
    """All that guards one model's weights."""

    def __init__(self) -> None:
        self._weights: dict[int, AwaitedWeight] = {}
        self._forks: set[torch.Stream] = set()
        self._stand_ins: list[_WaitingTable | _WaitingCall] = []
        self.is_in_forward = self.is_in_compiled_module = False
        self.trusts_calls = True
        """False once compiled code has come upon a guarded weight in some other way."""
        self.raisings = 0
        weakref.finalize(self, _finish_dropped, self._weights)
        _watch_the_process()

    def compiled_modules(self, model: nn.Module) -> set[nn.Module]:
        """Returns the modules whose calls run under torch.compile, and can be made to wait."""
        return set(
            filter(compile_private.is_compiled, model.modules() if self.trusts_calls else ())
        )

    def raise_over(
        self, arrivals: Iterable[Arrival], model: nn.Module, compiled: set[nn.Module]
    ) -> None:
        self.raisings, self.is_in_forward = self.raisings + 1, False
        self._remove_stand_ins()
        self._forks.clear()
        _raised[self] = None
        compile_private.call_before_compiling(_before_compiling)
        for arrival in arrivals:
            for param in arrival.params:
                self._weights[id(param)] = AwaitedWeight(param, arrival)
                param.__class__ = Arriving
        hidden: set[nn.Module] = set()
        for module in model.modules():
            if module in compiled and module not in hidden:
                self._stand_ins.append(_WaitingCall(module, self))
                hidden.update(module.modules())
            own = module_private.parameter_table(module).values()
            if module not in hidden and not self._weights.keys().isdisjoint(map(id, own)):
                self._stand_ins.append(_WaitingTable(module, self))

    def before_use(self, param: Tensor | None, blocks: bool = False) -> None:
        """The guard stays until the weight is safe on every stream, or the forward pass ends."""
        if (weight := self._weights.get(id(param))) is None:
            return
        weight.wait()
        if self.is_in_forward:
            return
        if blocks:
            weight.arrival.block()
        if weight.arrival.is_over():
            self.lift([weight.param])

    def note_fork(self, stream: torch.Stream) -> None:
        """A stream that now waits for another may take that to mean that the step is over."""
        if stream not in self._forks:
            self._forks.add(stream)
            for arrival in {weight.arrival for weight in self._weights.values()}:
                arrival.also_order(stream)

    def lift(self, params: Iterable[Tensor] | None = None) -> None:
        """Waits for these parameters, or for all, and makes them ordinary again."""
        for key in list(self._weights) if params is None else map(id, params):
            if weight := self._weights.get(key):
                weight.finish()
                weight.param.__class__ = nn.Parameter
                self._weights.pop(key, None)
        if not self._weights:
            self._remove_stand_ins()
            _raised.pop(self, None)

    def before_compiling(self) -> None:
        params = (weight.param for weight in self._weights.values())
        if not self.is_in_compiled_module and any(map(compile_private.was_traced, params)):
            self.trusts_calls = False  # or it would be compiled again in every step
        self.lift()

    def _remove_stand_ins(self) -> None:
        while self._stand_ins:
            self._stand_ins.pop().remove()


def _finish_dropped(weights: dict[int, AwaitedWeight]) -> None:
    """The model is gone, but a parameter may be kept, and no memory may be freed while in use."""
    for weight in weights.values():
        with contextlib.suppress(RuntimeError):
            weight.finish()
            weight.param.__class__ = nn.Parameter


def _wait_for_weights_in(arguments: object) -> None:
    for guards in list(_raised):
        for tensor in functions.tensors_in(arguments):
            guards.before_use(tensor)


def lift_all() -> None:
    for guards in list(_raised):
        guards.lift()


def _before_compiling(_: object) -> None:
    for guards in list(_raised):
        guards.before_compiling()


def _lift_quietly() -> None:
    """If another rank has failed, that is reported where the weights are used."""
    with contextlib.suppress(RuntimeError):
        lift_all()


def _lifting_first(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def lifting(*args: Any, **kwargs: Any) -> Any:
        lift_all()
        return method(*args, **kwargs)

    return lifting


def _waiting_for_arguments(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def waiting(script: Any, /, *args: Any, **kwargs: Any) -> Any:
        _wait_for_weights_in((args, kwargs))
        return method(script, *args, **kwargs)

    return waiting


def _noting_forks(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def noting(stream: torch.Stream, *args: Any, **kwargs: Any) -> Any:
        for guards in list(_raised):
            guards.note_fork(stream)
        return method(stream, *args, **kwargs)

    return noting


@functools.cache
def _watch_the_process() -> None:
    """Graphs, scripts, streams and forks read weights unseen. Other ranks need ours at exit."""
    for name in ("capture_begin", "replay"):
        setattr(torch.cuda.CUDAGraph, name, _lifting_first(getattr(torch.cuda.CUDAGraph, name)))
    for script in torch_private.script_callables():
        script.__call__ = _waiting_for_arguments(script.__call__)
    for name in ("wait_stream", "wait_event"):
        setattr(torch.cuda.Stream, name, _noting_forks(getattr(torch.cuda.Stream, name)))
    os.register_at_fork(before=_lift_quietly)
    atexit.register(_lift_quietly)
