import pytest
import torch

from tests import ranks


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["direct", "strict", pytest.param("nccl", marks=pytest.mark.nccl)])
def on_ranks(request):
    """`ranks.run` over each transport."""

    def run(function, size, *args):
        if request.param == "nccl" and torch.cuda.device_count() < size:
            pytest.skip(f"needs {size} GPUs")
        return ranks.run(function, size, *args, transport=request.param)

    return run
