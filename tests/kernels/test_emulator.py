"""The emulator catches what it claims to, and keeps out of the way otherwise."""

import pytest
import torch

from shardq8.kernels import cache, cuda, kernel_for
from shardq8.kernels.interface import BackendError
from tests.kernels import emulator as emulation
from tests.kernels.cases import ADAMW, EACH_DTYPE, over
from tests.kernels.harness import (
    CPU,
    assert_same_segments,
    new_segment,
    random,
    random_segment,
    train,
)


def kernel_with_bug(monkeypatch, name, correct, wrong, case=ADAMW):
    sources = dict(cache.sources())
    assert sources[name].count(correct) == 1
    sources[name] = sources[name].replace(correct, wrong)
    monkeypatch.setattr(cache, "sources", lambda: sources)
    return cuda.load(case.variant, CPU)


def test_a_misaligned_wide_load_fails_the_launch(emulator, monkeypatch):
    kernel = kernel_with_bug(monkeypatch, "cuda/block.cuh", b"addresses % 16", b"addresses % 4")
    with pytest.raises(BackendError, match="MISALIGNED_ADDRESS"):
        train(kernel, ADAMW, [new_segment(ADAMW, random((514,), 0)[2:])])
    train(kernel, ADAMW, [random_segment(ADAMW, (512,))])


def test_a_shuffle_that_lacks_a_lane_fails_the_launch(emulator, monkeypatch, capfd):
    early_exit = b"; tile + lane_start() < length;"
    kernel = kernel_with_bug(monkeypatch, "cuda/kernel.cu", b"; tile < length;", early_exit)
    with pytest.raises(BackendError, match="ILLEGAL_INSTRUCTION"):
        train(kernel, ADAMW, [random_segment(ADAMW, (300,))])
    assert "a shuffle lacks a lane" in capfd.readouterr().err
    train(kernel, ADAMW, [random_segment(ADAMW, (512,))])


@over([ADAMW, EACH_DTYPE[0]])
def test_a_gradient_anywhere_in_a_bucket_takes_the_fast_path(emulator, monkeypatch, case):
    slow_path = b"    const int start = tile + lane_start();\n"
    trap = b"    if (threadIdx.x % 32) return;\n" + slow_path
    kernel = kernel_with_bug(monkeypatch, "cuda/kernel.cu", slow_path, trap, case)
    expected = train(kernel, case, [random_segment(case, (1024,))])
    for offset in (1, 2, 3):

        def in_a_bucket(_, grad, offset=offset):
            return torch.cat([grad[:offset], grad])[offset:]

        actual = train(kernel, case, [random_segment(case, (1024,))], arrange=in_a_bucket)
        assert_same_segments(actual, expected)
    with pytest.raises(BackendError, match="ILLEGAL_INSTRUCTION"):
        train(kernel, case, [random_segment(case, (1000,))])


def test_kernel_for_gives_the_cuda_kernel_inside_the_block_only():
    def step():
        train(kernel_for("auto", ADAMW.variant, CPU), ADAMW, [random_segment(ADAMW, (9,))], 1)

    step()
    with emulation.emulated_cuda() as gpu:
        step()
        assert gpu.take_launches()
    step()
    assert not gpu.take_calls()
