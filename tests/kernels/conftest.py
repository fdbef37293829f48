import contextlib

import pytest
import torch

from shardq8.kernels import cpu, cuda
from tests.kernels.emulator import emulated_cuda
from tests.kernels.harness import CPU, Backend


@pytest.fixture
def emulator():
    with emulated_cuda() as gpu:
        yield gpu


@pytest.fixture(params=["reference", "cpu", "emulator", "cuda"])
def backend(request):
    """Every back end that the contract binds."""
    with contextlib.ExitStack() as stack:
        if request.param == "emulator":
            stack.enter_context(emulated_cuda())
            yield Backend("cpu", CPU, cuda.CHUNK)
        elif request.param == "cuda":
            if not torch.cuda.is_available():
                pytest.skip("there is no GPU")
            yield Backend("cuda", torch.device("cuda", torch.cuda.current_device()), cuda.CHUNK)
        else:
            yield Backend(request.param, CPU, cpu.CHUNK)
