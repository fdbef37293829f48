import functools
import gc

import pytest
import torch

from tests import ranks


def pytest_collection_finish():
    gc.freeze()  # or every full collection would walk all that the test modules have imported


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
