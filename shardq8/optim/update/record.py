"""Tells whether tensors still have the addresses, shapes and dtypes that a kernel's table holds.

Kernels write through the table's addresses, so every step asks first. That is all that a steady
step does per tensor, so it runs in torch's C++ and in `map`, with no loop in Python.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from shardq8._compat import torch_private

_is_tensor = type.__instancecheck__.__get__(Tensor)


class Record:
    """Describes all the parameters of a step. The gradients' addresses are free to change."""

    def __init__(
        self,
        has_grad: list[bool],
        params: Sequence[Tensor],
        weights: Sequence[Tensor],
        grads: Sequence[Tensor],
        states: Mapping[Tensor, Any],
    ) -> None:
        self._has_grad, self._params = has_grad, params
        # No kernel reads an empty gradient, and many may be one object, which torch's test refuses.
        self._is_read = [grad.numel() > 0 for grad in grads]
        self._are_alike = torch_private.test_of_likeness(self._tensors(weights, grads))
        self._addresses = _addresses(weights, list(map(states.get, params)))

    def fits(
        self,
        has_grad: list[bool],
        weights: Sequence[Tensor],
        grads: Sequence[Tensor],
        states: Mapping[Tensor, Any],
    ) -> bool:
        return (
            has_grad == self._has_grad
            and self._are_alike(*self._tensors(weights, grads))
            and _addresses(weights, list(map(states.get, self._params))) == self._addresses
        )

    def _tensors(self, weights: Sequence[Tensor], grads: Sequence[Tensor]) -> list[Tensor]:
        return [*weights, *itertools.compress(grads, self._is_read)]


def signature(weight: Tensor, grad: Tensor, state: Any) -> object:
    """Describes one parameter as `Record` does many, in a value to compare."""
    try:
        kinds = [
            (type(t), t.device, t.layout, t.dtype, t.shape, t.stride()) for t in (weight, grad)
        ]
        return kinds, _addresses([weight], [state])
    except RuntimeError:  # it has no strides, and binding it anew will say so
        return object()


def _addresses(weights: Sequence[Tensor], states: Sequence[Any]) -> object:
    try:
        stored = itertools.chain.from_iterable(map(dict.values, states))
        # Other code may keep numbers there.
        tensors = itertools.chain(weights, filter(_is_tensor, stored))
        sizes = list(map(len, states))
        return list(map(id, states)), sizes, list(map(Tensor.data_ptr, tensors))
    except (RuntimeError, TypeError):  # binding anew will put that right, or refuse it
        return object()
