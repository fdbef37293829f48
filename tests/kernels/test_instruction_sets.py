"""The CPU kernel's builds agree: AVX2, AVX-512 and NEON to the bit, the portable one closely."""

import shutil

import pytest
import torch

from shardq8.kernels import compiler, cpu
from tests.kernels import standalone
from tests.kernels.cases import ADAMW, HALF_WEIGHTS, Case, over
from tests.kernels.harness import (
    CPU,
    assert_same_segments,
    gradient,
    mixed_segments,
    train,
    with_census,
)
from tests.kernels.oracle import checked_step

CASES = [ADAMW, *HALF_WEIGHTS, Case("lars", "lattice", torch.bfloat16, corrected=True)]
CASES.append(Case("adamw", "lattice4", torch.bfloat16, corrected=True))
NATIVE = compiler.instruction_set()
CROSS_COMPILER, QEMU = "aarch64-linux-gnu-g++", "qemu-aarch64"


def native_build(case):
    return with_census(cpu.load(case.variant, CPU), case.variant)


def built_for(instruction_set, case, monkeypatch):
    monkeypatch.setattr(compiler, "instruction_set", lambda: instruction_set)
    return native_build(case)


def segments_to_step(case):
    segments = mixed_segments(case, 2048)
    segments[-1].weight.mul_(1e-4)  # fp16's subnormals
    segments[5].weight[::37] = 1e-39  # and those of the other types
    return segments


def trained(kernel, case):
    def widen_range(segment, grad):
        """Every decade of the code book, the coarsest lattice, and overflow in fp32."""
        if segment.count == 1000:
            grad = grad * torch.logspace(-30, 0, 100).repeat(10).to(grad.dtype)
            grad[::74] = 0
            grad[500] = min(1e21, torch.finfo(grad.dtype).max)
        return grad

    return train(kernel, case, segments_to_step(case), steps=3, arrange=widen_range)


def check_against_torch(kernel, case):
    segments = segments_to_step(case)
    for step in range(3):
        grads = [gradient(case, each, step).view(-1)[each.start :].clone() for each in segments]
        checked_step(kernel, case, segments, grads)


@pytest.mark.skipif(NATIVE != "AVX512", reason="the processor lacks AVX-512")
@over(CASES)
def test_avx2_and_avx512_give_the_same_bits(case, monkeypatch):
    results = [trained(built_for(name, case, monkeypatch), case) for name in ("AVX2", "AVX512")]
    assert_same_segments(*results)


@pytest.mark.skipif(NATIVE == "NEON", reason="every build for this processor uses NEON")
@over(CASES)
def test_the_portable_build_matches_torch(case, monkeypatch):
    check_against_torch(built_for("portable", case, monkeypatch), case)


@pytest.mark.skipif(
    not (shutil.which(CROSS_COMPILER) and shutil.which(QEMU)),
    reason="needs g++-aarch64-linux-gnu and qemu-user",
)
@over(CASES)
def test_the_neon_build_matches_torch_and_the_bits_of_avx(case):
    command = [CROSS_COMPILER, "-static", *compiler.code_flags("NEON"), *cpu.defines(case.variant)]
    neon = standalone.load(case.variant, cpu.CHUNK, command, launcher=[QEMU])
    check_against_torch(neon, case)
    if NATIVE != "portable":
        assert_same_segments(trained(neon, case), trained(native_build(case), case))


@pytest.mark.parametrize(
    ("machine", "capability", "expected"),
    [
        ("x86_64", "AVX512", "AVX512"),
        ("x86_64", "AVX2", "AVX2"),
        ("x86_64", "DEFAULT", "portable"),
        ("aarch64", "SVE256", "NEON"),
        ("arm64", "DEFAULT", "NEON"),
    ],
)
def test_the_build_follows_torchs_choice(monkeypatch, machine, capability, expected):
    monkeypatch.setattr(compiler.platform, "machine", lambda: machine)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    assert compiler.instruction_set() == expected
