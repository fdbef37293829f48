import functools
import gc
import os
from unittest import mock

import pytest
import torch

from tests import ranks
from tests.kept_ranks import KeptRanks
from tests.kernels import precompiled


def pytest_collection_finish():
    gc.freeze()  # or every full collection would walk all that the test modules have imported


@pytest.fixture(scope="session", autouse=True)
def _checked_kernels(tmp_path_factory):
    """Where the ranks of `ranks.run` note the kernels that have passed their self-check."""
    with mock.patch.dict(os.environ, CHECKED_KERNELS=str(tmp_path_factory.mktemp("checked"))):
        yield


@pytest.fixture(scope="session", autouse=True)
def _precompiled_headers():
    with precompiled.for_cpu_kernels():
        yield


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


_NCCL = pytest.param("nccl", marks=pytest.mark.nccl)


@pytest.fixture(scope="module")
def _kept_ranks():
    yield (kept := KeptRanks())
    kept.close()


@pytest.fixture
def run_ranks(request, _kept_ranks):
    """`ranks.run`, or in a test marked `keeps_ranks` the same on processes that its file shares."""
    return _kept_ranks.run if request.node.get_closest_marker("keeps_ranks") else ranks.run


@pytest.fixture(params=["direct", "strict", _NCCL])
def on_each_transport(request, run_ranks):
    """For a test of the collectives themselves."""
    return functools.partial(run_ranks, transport=request.param)


@pytest.fixture(params=["direct", _NCCL])
def on_ranks(request, run_ranks):
    """On the CPU's wire for large tensors, and on GPUs, where "strict"'s rules hold as well."""
    return functools.partial(run_ranks, transport=request.param)


@pytest.fixture(params=["gloo", _NCCL])
def on_devices(request, run_ranks):
    """On CPUs, and on GPUs."""
    return functools.partial(run_ranks, transport=request.param)
