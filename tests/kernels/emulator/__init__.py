"""Runs the CUDA back end without a GPU.

    with emulated_cuda() as gpu:
        ...  # kernels for CPU tensors are now the CUDA ones
        assert len(gpu.take_launches()) == 2

The CUDA source, the table and the launch code are the real ones. The compiler and the driver are
not, so this says nothing of speed or of NVIDIA's code generation.
"""

import contextlib
import ctypes
import functools
import os
import sys
from typing import NamedTuple
from unittest import mock

import pytest
import torch

from shardq8 import kernels
from shardq8.kernels import compiler, cuda, packets, selfcheck
from shardq8.kernels.cuda import libraries, nvrtc, runtime
from tests.kernels import native, nvidia

FLAGS = (
    "-std=c++17",
    "-O1",
    "-ffp-contract=off",
    "-fno-strict-aliasing",
    "-U_FORTIFY_SOURCE",  # it forbids a longjmp to another stack
    "-fsanitize=alignment",  # a GPU faults on a misaligned wide load, where a CPU would not
)
_LIBRARY = ("-shared", "-fPIC", "-fvisibility=hidden")


class Call(NamedTuple):
    name: str
    device: int
    """That of the context that was current, or -1."""
    stream: int


class EmulatedGpu:
    def __init__(self, double):
        self._double = double
        self.streams = {}
        """torch's current stream by device. The default is 0."""
        self.uploads = []
        """The device that each table was sent to."""
        self.capturing = False
        self._graph_memory = []

    @contextlib.contextmanager
    def capture(self):
        """Records launches for `replay`. Unlike a real graph, it lets torch's operations run."""
        self.capturing, self._graph_memory = True, []
        self._double.double_capture(True)
        try:
            yield
        finally:
            self.capturing = False
            self._double.double_capture(False)

    def replay(self):
        for memory in self._graph_memory:
            memory.fill_(0xAB)  # other work of the graph may have had it in between
        assert self._double.double_replay() == 0

    def allocate(self, size, device):
        self._graph_memory.append(torch.empty(size, dtype=torch.uint8))
        return self._graph_memory[-1]

    def take_calls(self):
        """The driver calls since the last look."""
        lines = map(str.split, self._double.double_take_calls().decode().splitlines())
        return [Call(name, int(device), int(stream)) for name, device, stream in lines]

    def take_launches(self):
        return [call for call in self.take_calls() if call.name == "cuLaunchKernel"]

    def current_stream(self, device):
        return self.streams.get(device, 0)

    def upload(self, content, device):
        self.uploads.append(device)
        return torch.frombuffer(content, dtype=torch.uint8).clone()


@contextlib.contextmanager
def emulated_cuda():
    """Sends CPU tensors to the CUDA back end. Skips the test where that cannot be done.

    A kernel is bound when `kernel_for` returns it, so make and step an optimizer inside the block.
    """
    gpu = EmulatedGpu(load_driver_double())
    real_ordinal = runtime.ordinal
    with (
        mock.patch.dict(kernels.FUSED, cpu=cuda),
        mock.patch.object(libraries, "driver", load_driver_double),
        mock.patch.multiple(nvrtc, **_AS_NVRTC),
        mock.patch.multiple(
            runtime,
            ordinal=lambda device: real_ordinal(device) if device.type == "cuda" else 0,
            name=lambda device: "emulated GPU",
            capability=lambda device: 90,
            current_stream=gpu.current_stream,
            upload=gpu.upload,
            allocate=gpu.allocate,
            is_capturing=lambda: gpu.capturing,
        ),
    ):
        kernels.kernel_for.cache_clear()
        gpu.take_calls()
        try:
            yield gpu
        finally:
            kernels.kernel_for.cache_clear()


def stand_in_for_the_driver(hollow):
    """For good, under the pretend GPU. A hollow one builds, checks and runs no kernel."""
    double, libraries.driver = load_driver_double(), load_driver_double
    vars(nvrtc).update(_AS_NVRTC)
    if hollow:
        double.double_hollow()
        nvrtc.build = lambda *_: b"nothing"
        selfcheck.check = packets.Coder.check = lambda *_: None
    return EmulatedGpu(double)


@functools.cache
def load_driver_double():
    if sys.platform != "linux":
        pytest.skip("the CUDA emulator needs Linux")
    headers = nvidia.find("include/cuda.h").parent
    command = [*_compiler(), "-std=c++17", *_LIBRARY, f"-I{headers}"]
    double = ctypes.CDLL(str(native.build(command, "emulator/driver_double.cpp", "-ldl")))
    double.double_take_calls.restype = ctypes.c_char_p
    return double


def build_image(defines, target=None, source=None):
    command = [*_compiler(), *FLAGS, *_LIBRARY, "-Wl,-Bsymbolic", *defines]
    return os.fsencode(native.build(command, "emulator/module.cpp", precompiles=True))


def _compiler():
    return compiler.find_compiler().command


_AS_NVRTC = {"build": build_image, "architectures": lambda: [90], "version": lambda: "emulated"}
