"""Lets a hollow job offload a model that is larger than this machine's memory."""

import contextlib
from unittest import mock

import torch

from shardq8.codecs import Field
from shardq8.kernels import cpu
from shardq8.optim import pinned
from shardq8.parallel import host


@contextlib.contextmanager
def untouched():
    """Weights and state on the host get addresses, but are never written. CPU kernels are idle."""
    with (
        mock.patch.object(Field, "zeros", _empty_field),
        mock.patch.object(cpu, "_library", return_value=mock.MagicMock()),
        mock.patch.object(host, "require_memory"),
        mock.patch.object(pinned.Slabs, "holding", _empty_if_unpinned),
    ):
        yield


def _empty_field(field, count, device):
    return torch.empty(field.length(count), dtype=field.dtype, device=device)


def _empty_if_unpinned(slabs, values):
    return values if values.is_pinned() else slabs.empty(values.shape, values.dtype)
