"""Lets a plain tensor take a sharded one as its `data`.

torch's setter asks only the plain side whether it overrides anything. It would take the sharded
tensor's empty storage for real, and the next use would crash the process.
"""

import functools
from typing import Any, cast

from torch import Tensor

from shardq8._compat import fsdp_private
from shardq8.parallel.fsdp import wholes
from shardq8.parallel.fsdp.replaced import successor
from shardq8.parallel.fsdp.tensors import IS_WEIGHT, Sharded

_TORCHS: Any = Tensor.data


class _Data(property):
    __name__ = "data"  # by which `__torch_function__` knows it


def _set_data(tensor: Tensor, value: Any) -> None:
    value = successor(value)
    if isinstance(value, Sharded) and not isinstance(successor(tensor), Sharded):
        if IS_WEIGHT in vars(fsdp_private.rows_in(value)):
            raise RuntimeError(
                "At stage 3 a plain tensor cannot share the memory of a sharded weight, and so "
                "would not follow it. To take a copy, assign `weight.data.clone()`."
            )
        value = wholes.plain(cast(Sharded, value.detach()).full_tensor())
    _TORCHS.__set__(tensor, value)


@functools.cache
def guard_plain_tensors() -> None:
    Tensor.data = _Data(_TORCHS.__get__, _set_data)  # type: ignore[assignment]
