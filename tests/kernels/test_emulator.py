"""The emulator catches what it claims to, and keeps out of the way otherwise."""

import pytest
import torch

from shardq8.backends import cache, cuda, kernel_for
from shardq8.backends.cuda.bindings import call, library
from shardq8.backends.work import BackendError
from tests.kernels import emulator as emulation
from tests.kernels.cases import ADAMW
from tests.kernels.harness import CPU, new_segment, random, random_segment, train


def kernel_with_bug(monkeypatch, name, correct, wrong):
    sources = dict(cache.sources())
    assert sources[name].count(correct) == 1
    sources[name] = sources[name].replace(correct, wrong)
    monkeypatch.setattr(cache, "sources", lambda: sources)
    return cuda.load(ADAMW.variant, CPU)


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


def test_the_double_records_calls_that_it_does_not_offer(emulator):
    driver = library("driver")
    with pytest.raises(BackendError, match="NOT_SUPPORTED"):
        call(driver.cuStreamSynchronize, driver.CUstream(0))
    assert [each.name for each in emulator.take_calls()] == ["cuStreamSynchronize"]


def test_kernel_for_gives_the_cuda_kernel_inside_the_block_only():
    def step():
        train(kernel_for("auto", ADAMW.variant, CPU), ADAMW, [random_segment(ADAMW, (9,))], 1)

    step()
    with emulation.emulated_cuda() as gpu:
        step()
        assert gpu.take_launches()
    step()
    assert not gpu.take_calls()


@pytest.mark.parametrize(
    ("owner", "probe"), [(torch.cuda, "is_available"), (emulation, "_driver_is_installed")]
)
def test_the_double_never_shadows_a_real_driver(emulator, monkeypatch, owner, probe):
    monkeypatch.setattr(emulation, "_driver_is_installed", lambda: False)
    monkeypatch.setattr(owner, probe, lambda: True)
    with pytest.raises(pytest.skip.Exception, match="would shadow"):
        emulation.load_driver_double.__wrapped__()


def test_a_library_with_the_drivers_name_counts_as_a_driver(emulator):
    assert emulation._driver_is_installed()
