"""Neither kernel reads or writes past a tensor's memory."""

import sys

import pytest

from shardq8.kernels import compiler, cpu, cuda
from shardq8.kernels.interface import Segment
from tests.kernels import emulator, standalone
from tests.kernels.cases import ADAMW, CORRECTED, HALF_WEIGHTS, Case, over
from tests.kernels.harness import mixed_segments, random, random_segment
from tests.kernels.oracle import checked_step

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="the emulator needs Linux"),
    pytest.mark.parametrize("device", [cpu, cuda], ids=["cpu", "emulator"]),
]


def sanitized_kernel(device, variant):
    flags = emulator.FLAGS if device is cuda else compiler.code_flags(compiler.instruction_set())
    # Without position independence, older runtimes also start where addresses are very random.
    sanitizer = ["-O1", "-fsanitize=address", "-no-pie"]
    command = [*compiler.find_compiler().command, *flags, *sanitizer, *device.defines(variant)]
    return standalone.load(variant, device.CHUNK, command)


@over([ADAMW, HALF_WEIGHTS[1], Case("amsgrad", "fp32"), CORRECTED[1]])
def test_every_path_stays_in_bounds(device, case):
    segments = mixed_segments(case, device.CHUNK)
    grads = [random((2 * segment.count,), 1, case.grad)[1::2] for segment in segments]
    kernel = sanitized_kernel(device, case.variant)
    checked_step(kernel, case, segments, grads)
    checked_step(kernel, case, segments, [grad.contiguous() for grad in grads])


@pytest.mark.parametrize("size", [256, 300], ids=["whole tile", "short tile"])
@pytest.mark.parametrize("short", ["weight", "grad", "exp_avg_codes", "exp_avg_sq_scales"])
def test_a_planted_overrun_is_caught(device, short, size):
    whole = random_segment(ADAMW, (size,))
    tensors = {"weight": whole.weight, "grad": random((size,), 1), **whole.state}
    tensors[short] = tensors[short][:-1].clone()
    segment = Segment(tensors["weight"], tensors, ADAMW.variant, 0, size, seed=0)
    # ASan has no name for an access that starts in bounds and ends outside.
    report = "AddressSanitizer: (heap-buffer-overflow|unknown-crash)"
    with pytest.raises(standalone.KernelCrashedError, match=report):
        sanitized_kernel(device, ADAMW.variant)([(segment, tensors["grad"], ADAMW.hyper())])
