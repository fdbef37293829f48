"""Tells whether a loader gives a batch again that it gave in an earlier run."""

import itertools
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

_MOST_LEAVES, _MOST_ELEMENTS = 16, 64


def fingerprint(batch: Any) -> int:
    """Returns a checksum of a few of its values. It reads nothing that is on a GPU."""
    return zlib.crc32(b",".join(itertools.islice(_leaves(batch), _MOST_LEAVES)))


def _leaves(node: Any) -> Iterator[bytes]:
    if isinstance(node, int | float | str | np.generic):
        yield str(node)[:256].encode(errors="replace")
    elif isinstance(node, list | tuple | Mapping):
        children = node.values() if isinstance(node, Mapping) else node
        for child in itertools.islice(children, _MOST_LEAVES):
            yield from _leaves(child)
    elif isinstance(node, np.ndarray) and not node.dtype.hasobject:
        yield node.flat[:: node.size // _MOST_ELEMENTS + 1].tobytes()
    elif type(node) is torch.Tensor and _is_dense_on_the_host(node):
        while node.dim() > 1 and not node.is_contiguous():  # or all of it would be copied
            node = node[0]
        sample = node.detach().reshape(-1)[:: node.numel() // _MOST_ELEMENTS + 1]
        yield repr(sample.tolist()).encode()


def _is_dense_on_the_host(tensor: torch.Tensor) -> bool:
    is_special = tensor.is_nested or tensor.is_quantized
    return tensor.is_cpu and tensor.layout == torch.strided and not is_special
