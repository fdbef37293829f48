"""What the CUDA back end asks of the driver and of torch."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from shardq8.kernels import cuda, kernel_for
from shardq8.kernels.cuda import runtime
from shardq8.kernels.interface import BackendError
from tests.kernels.cases import ADAMW, LR
from tests.kernels.harness import CPU, assert_same_segments, gradient, random_segment, train

GPUS = [torch.device("cuda", index) for index in range(4)]


def segments(count):
    return [random_segment(ADAMW, (10 + index,)) for index in range(count)]


@pytest.mark.parametrize("count", [1, 300])
def test_a_step_is_one_upload_and_two_launches_and_nothing_else(emulator, count):
    """So it makes no call to synchronise, copy or allocate: the double offers none."""
    kernel = cuda.load(ADAMW.variant, GPUS[0])
    emulator.take_calls()
    train(kernel, ADAMW, segments(count), steps=1)
    names = [call.name for call in emulator.take_calls()]
    assert names == ["cuCtxPushCurrent_v2", "cuLaunchKernel", "cuCtxPopCurrent_v2"] * 2
    assert len(emulator.uploads) == 1


def test_a_step_reads_no_tensor_on_the_host(emulator):
    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            operations.append(function)
            return function(*args, **kwargs or {})

    kernel, operations = kernel_for("auto", ADAMW.variant, CPU), []
    hyper = ADAMW.hyper(torch.tensor(LR))
    work = [(segment, gradient(ADAMW, segment, 0), hyper) for segment in segments(3)]
    with Recorder():
        kernel(work)
    assert operations == [torch.ops.aten.clone.default], "only the emulator's upload"


def test_each_step_uses_its_own_device_and_that_devices_current_stream(emulator):
    kernels = {device: cuda.load(ADAMW.variant, device) for device in (GPUS[1], GPUS[3])}
    for device, stream in [(GPUS[3], 0), (GPUS[1], 0x7F00_1234_5678), (GPUS[3], 0x7F00_0000_0010)]:
        emulator.streams[device] = stream
        train(kernels[device], ADAMW, segments(2), steps=1)
        assert emulator.take_launches() == [("cuLaunchKernel", device.index, stream)] * 2
        assert emulator.uploads[-1] == device


def test_a_thread_that_has_never_used_cuda_can_step(emulator):
    kernel = cuda.load(ADAMW.variant, GPUS[2])
    with ThreadPoolExecutor(1) as pool:
        ours = pool.submit(train, kernel, ADAMW, segments(2)).result()
    assert_same_segments(ours, train(kernel, ADAMW, segments(2)))


def test_a_failed_launch_raises_and_restores_the_context(emulator, monkeypatch):
    kernel = cuda.load(ADAMW.variant, GPUS[1])
    with monkeypatch.context() as patch:
        patch.setattr(cuda, "THREADS", 2048)
        with pytest.raises(BackendError, match="cuLaunchKernel failed with CUDA_ERROR_INVALID_VAL"):
            train(kernel, ADAMW, segments(1))
    emulator.take_calls()
    train(kernel, ADAMW, segments(1), steps=1)
    assert emulator.take_calls()[0] == ("cuCtxPushCurrent_v2", -1, 0)


def test_the_stream_is_asked_for_by_device(monkeypatch):
    streams = {device: SimpleNamespace(cuda_stream=100 + device.index) for device in GPUS}
    monkeypatch.setattr(torch.cuda, "current_stream", streams.get)
    assert runtime.current_stream(GPUS[2]) == 102


def test_the_table_is_uploaded_from_pinned_memory_without_waiting(monkeypatch):
    class Recorder(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function not in (torch.Tensor.pin_memory, torch.Tensor.to):
                return function(*args, **kwargs or {})
            calls.append((function.__name__, args[1:], kwargs or {}))
            return args[0]

    calls = []
    with Recorder():
        runtime.upload(bytearray(8), GPUS[1])
    assert calls == [("pin_memory", (), {}), ("to", (GPUS[1],), {"non_blocking": True})]
