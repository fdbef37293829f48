"""Without a sound kernel, `auto` warns once with the cause, and a named back end raises."""

import ctypes.util
import warnings

import pytest
import torch

from shardq8 import kernels
from shardq8.kernels import cpu, kernel_for, reference, selfcheck
from shardq8.kernels.interface import BackendError
from tests.kernels.cases import ADAMW, EACH_CODEC, EACH_DTYPE, over
from tests.kernels.harness import CPU, assert_same_segments, random_segment, train


@pytest.fixture(autouse=True)
def fresh_process(monkeypatch):
    monkeypatch.setattr(kernels, "_warned_about", set())
    kernel_for.cache_clear()
    yield
    kernel_for.cache_clear()


def no_compiler(monkeypatch, tmp_path):
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    return "no C++ compiler was found"


def misspelt_compiler(monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", str(tmp_path / "g+"))
    return "g+' does not run"


def fake_compiler(monkeypatch, tmp_path, script):
    program = tmp_path / "c++"
    program.write_text(f'#!/bin/sh\n[ "$1" = --version ] && exit 0\n{script}\n')
    program.chmod(0o700)
    monkeypatch.setenv("CXX", str(program))
    monkeypatch.setenv("SHARDQ8_CACHE_DIR", str(tmp_path))


def failing_compiler(monkeypatch, tmp_path):
    fake_compiler(monkeypatch, tmp_path, "echo 'math.h: no such file' >&2; exit 1")
    return "math.h: no such file"


def unloadable_library(monkeypatch, tmp_path):
    fake_compiler(monkeypatch, tmp_path, "echo rubbish > kernel.so")
    return "cannot be built or loaded"


def wrong_kernel(monkeypatch, tmp_path):
    def load(variant, device):
        kernel = reference.load(variant)
        return lambda work, *rest: kernel(
            [(s, grad, hyper._replace(lr=0.101)) for s, grad, hyper in work], *rest
        )

    monkeypatch.setattr(cpu, "load", load)
    return "failed its self-check: weights differ"


FAULTS = [no_compiler, misspelt_compiler, failing_compiler, unloadable_library, wrong_kernel]


@pytest.mark.parametrize("fault", FAULTS)
def test_auto_warns_once_with_the_cause_and_still_steps(fault, monkeypatch, tmp_path):
    cause = fault(monkeypatch, tmp_path)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        kernels = {case: kernel_for("auto", case.variant, CPU) for case in EACH_CODEC}
    (warning,) = caught
    assert warning.category is RuntimeWarning
    assert "falls back to the reference" in str(warning.message)
    assert cause in str(warning.message)

    for case, kernel in kernels.items():
        expected = train(reference.load(case.variant), case, [random_segment(case, (300,))])
        assert_same_segments(train(kernel, case, [random_segment(case, (300,))]), expected)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_back_end_asked_for_by_name_raises(fault, monkeypatch, tmp_path):
    cause = fault(monkeypatch, tmp_path)
    with pytest.raises(BackendError, match="backend='cpu' is not available") as raised:
        kernel_for("cpu", ADAMW.variant, CPU)
    assert cause in str(raised.value)


def test_a_back_end_for_another_device_raises():
    with pytest.raises(BackendError, match="backend='cuda' cannot step a parameter on cpu"):
        kernel_for("cuda", ADAMW.variant, CPU)


def test_a_device_without_a_kernel_warns():
    with pytest.warns(RuntimeWarning, match="no fused kernel for meta devices"):
        kernel_for("auto", ADAMW.variant, torch.device("meta"))


@pytest.mark.parametrize(
    ("version", "cause"), [(None, "has no CUDA"), ("99.1", "libnvrtc.so.99.*reinstall torch")]
)
def test_a_missing_nvrtc_is_named(monkeypatch, version, cause):
    monkeypatch.setattr(torch.version, "cuda", version)
    monkeypatch.setattr(kernels.cuda.runtime, "capability", lambda device: 90)
    with pytest.warns(RuntimeWarning, match=cause):
        kernel_for("auto", ADAMW.variant, torch.device("cuda", 0))


@pytest.mark.skipif(bool(ctypes.util.find_library("cuda")), reason="there is a driver")
def test_a_missing_driver_is_named():
    with pytest.raises(BackendError, match="libcuda.so.1.*Install NVIDIA's driver"):
        kernels.cuda.driver.Module(b"", 0)


@over([*EACH_CODEC, EACH_DTYPE[0]])
def test_the_self_check_sees_a_wrong_tail_in_any_tensor(case):
    sound = reference.load(case.variant)
    selfcheck.check(sound, case.variant, CPU)
    for name in [
        "weight",
        "step",
        *(field.name for field in case.variant.codec.fields(case.variant.rule)),
    ]:

        def faulty(work, controls, name=name):
            sound(work, controls)
            for segment, _, _ in work:
                tensor = segment.weight[-1] if name == "weight" else segment.state[name].view(-1)
                tensor[-max(1, len(tensor) // 100) :] = 0

        with pytest.raises(BackendError, match="failed its self-check"):
            selfcheck.check(faulty, case.variant, CPU)


def test_the_self_check_ignores_and_keeps_the_callers_settings():
    random_state = torch.get_rng_state()
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("meta"), torch.autocast("cpu"), torch.inference_mode():
            for case in EACH_CODEC:
                kernel_for("cpu", case.variant, CPU)
    finally:
        torch.set_default_dtype(torch.float32)
    assert torch.equal(torch.get_rng_state(), random_state)
