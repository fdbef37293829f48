import functools
import gc
import os
from unittest import mock

import pytest
import torch

from tests import ranks


def pytest_collection_finish():
    gc.freeze()  # or every full collection would walk all that the test modules have imported


@pytest.fixture(scope="session", autouse=True)
def _checked_kernels(tmp_path_factory):
    """Where the ranks of `ranks.run` note the kernels that have passed their self-check."""
    with mock.patch.dict(os.environ, CHECKED_KERNELS=str(tmp_path_factory.mktemp("checked"))):
        yield


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["direct", "strict", pytest.param("nccl", marks=pytest.mark.nccl)])
def on_ranks(request):
    """`ranks.run` over each transport."""
    return functools.partial(ranks.run, transport=request.param)


@pytest.fixture(params=["gloo", pytest.param("nccl", marks=pytest.mark.nccl)])
def on_devices(request):
    """`ranks.run` on CPUs, and on GPUs."""
    return functools.partial(ranks.run, transport=request.param)
