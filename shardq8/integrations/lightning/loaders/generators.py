"""Reads and sets the random number generators of a process, and those inside a data loader.

The states are plain values: `==` compares them, and `weights_only` loads them.
"""

import functools
import random
import types
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import Sampler

States = dict[str, Any]

_CPU = torch.device("cpu")
_NOT_SEARCHED: Any = (
    *(str, int, float, types.NoneType, type, types.ModuleType, types.FunctionType),
    *(torch.Tensor, torch.nn.Module, *weakref.ProxyTypes),
)
_LONGEST_SEARCHED_CONTAINER = 256  # longer ones hold samples, and not transforms or data sets
_MOST_SEARCHED_OBJECTS = 5000
_TRAINERS = ("trainer", "_trainer")  # through which everything else could be reached


def of_process(device: torch.device = _CPU) -> States:
    """Returns the states of the global generators. It does not wait for the device."""
    states = {
        "python": random.getstate(),
        "numpy": _without_arrays(np.random.get_state(legacy=False)),
        "cpu": as_bytes(torch.get_rng_state()),
    }
    if device.type != "cpu":
        states[device.type] = as_bytes(torch.get_device_module(device).get_rng_state(device))
    return states


def set_in_process(states: States, device: torch.device = _CPU) -> None:
    random.setstate(states["python"])
    np.random.set_state(states["numpy"])
    torch.set_rng_state(_as_tensor(states["cpu"]))
    if device.type != "cpu" and device.type in states:
        torch.get_device_module(device).set_rng_state(_as_tensor(states[device.type]), device)


@contextmanager
def process_left_unchanged() -> Iterator[None]:
    before = of_process()
    try:
        yield
    finally:
        set_in_process(before)


class _Access(NamedTuple):
    read: Callable[[], Any]
    write: Callable[[Any], object]


class Generators:
    """Finds the generators, samplers' seeds and counts of epochs in some objects, however deep."""

    def __init__(self, roots: Mapping[str, object], only: str = "") -> None:
        """With `only=":seed"`, it keeps the seeds alone."""
        self._found = {path: access for path, access in _search(roots) if path.endswith(only)}

    def read(self) -> States:
        return {path: access.read() for path, access in self._found.items()}

    def write(self, states: States) -> None:
        for path in states.keys() & self._found.keys():
            self._found[path].write(states[path])

    def read_with_process(self) -> States:
        return of_process() | self.read()

    def write_with_process(self, states: States) -> None:
        set_in_process(states)
        self.write(states)


def _search(roots: Mapping[str, object]) -> Iterator[tuple[str, _Access]]:
    waiting, seen = deque(roots.items()), set[int]()
    while waiting and len(seen) < _MOST_SEARCHED_OBJECTS:
        path, node = waiting.popleft()
        if id(node) in seen or issubclass(type(node), _NOT_SEARCHED):
            continue
        seen.add(id(node))
        if access := _access_to_generator(node):
            yield f"{path}:{type(node).__name__}", access
            continue
        if access := _access_to_epoch(node):
            yield f"{path}:epoch", access
        if isinstance(node, Sampler) and type(_attributes(node).get("seed")) is int:
            yield f"{path}:seed", _access_to_attribute(node, "seed")
        waiting.extend((f"{path}.{name}", child) for name, child in _children(node))


def _children(node: object) -> list[tuple[object, object]]:
    if not isinstance(node, list | tuple | dict):
        return [item for item in _attributes(node).items() if item[0] not in _TRAINERS]
    if len(node) > _LONGEST_SEARCHED_CONTAINER:
        return []
    return list(dict.items(node) if isinstance(node, dict) else enumerate(node))


def _attributes(node: object) -> dict[str, Any]:
    """Copies an object's attributes, without running any `__getattr__` of the user's."""
    try:
        return dict(object.__getattribute__(node, "__dict__"))
    except AttributeError:
        return {}


def _access_to_generator(node: object) -> _Access | None:
    if isinstance(node, torch.Generator):
        return _Access(
            lambda: as_bytes(node.get_state()), lambda state: node.set_state(_as_tensor(state))
        )
    if isinstance(node, random.Random) and not isinstance(node, random.SystemRandom):
        return _Access(node.getstate, node.setstate)
    if isinstance(node, np.random.RandomState):
        return _Access(lambda: _without_arrays(node.get_state(legacy=False)), node.set_state)
    if isinstance(node, np.random.Generator):
        bits = node.bit_generator
        write = functools.partial(setattr, bits, "state")
        return _Access(lambda: _without_arrays(bits.state), write)
    return None


def _access_to_epoch(node: Any) -> _Access | None:
    """Finds a count of epochs, with which samplers and data sets commonly seed their order."""
    for name in ("epoch", "_epoch"):
        if type(_attributes(node).get(name)) is int:
            return _access_to_attribute(node, name)
    if hasattr(type(node), "set_epoch") and type(getattr(node, "epoch", None)) is int:
        return _Access(lambda: node.epoch, node.set_epoch)
    return None


def _access_to_attribute(node: object, name: str) -> _Access:
    return _Access(*(functools.partial(use, node, name) for use in (getattr, setattr)))


def as_bytes(state: torch.Tensor) -> bytes:
    return state.numpy().tobytes()


def _as_tensor(state: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(state), dtype=torch.uint8)


def _without_arrays(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _without_arrays(value) for key, value in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state
