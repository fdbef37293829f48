"""The passes of csrc/cpu/adam_passes.h give the same bits as the general step."""

import pytest
import torch

from shardq8.codecs import CORRECTION
from shardq8.kernels import compiler, cpu
from tests.kernels.cases import ADAMW, CORRECTED, EACH_DTYPE, HALF_WEIGHTS, over
from tests.kernels.harness import CPU, assert_same_bits, contents, new_segment, random

BLOCKS, BLOCK = 203, 128

_RUNS_HERE = {"AVX512": ["AVX2", "AVX512"], "AVX2": ["AVX2"]}.get(compiler.instruction_set(), [])


def gradient(step):
    """Blocks run from under the floor to overflow, and have from one to 2^20 times the range."""
    sizes = torch.logspace(-22, 19.5, BLOCKS)[:, None]
    octaves = torch.arange(BLOCKS)[:, None] % 21 * torch.linspace(0, 1, BLOCK)
    noise = random((BLOCKS, BLOCK), step)
    grad = sizes * 2**-octaves * (noise if step > 3 else noise.sign())
    grad[::5, ::3] = 0
    grad[::13] *= step > 5
    if step == 4:
        grad[60:69, 7] = torch.tensor([torch.nan, torch.inf, 3e38]).repeat(3)
    return grad.view(-1)


@pytest.mark.parametrize("instruction_set", _RUNS_HERE)
@over([ADAMW, HALF_WEIGHTS[0], CORRECTED[0], EACH_DTYPE[-1]])
@pytest.mark.parametrize(
    "options", [{}, {"eps": 1e-18}, {"betas": (0, 0)}, {"lr": 1e9, "weight_decay": 0}], ids=str
)
def test_a_block_gets_the_same_bits_either_way(case, options, instruction_set, monkeypatch):
    monkeypatch.setattr(compiler, "instruction_set", lambda: instruction_set)
    kernel = cpu.load(case.variant, CPU)
    weight = random((BLOCKS, BLOCK), 0) * torch.logspace(-14, 20, 7).repeat(BLOCKS // 7)[:, None]
    edges = [0, -0.0, torch.inf, -torch.inf, torch.nan, 1e-39, 1e-32, 3.38e38, 1]
    weight[100:190:10, 9] = torch.tensor(edges)
    passed, general = (new_segment(case, weight.view(-1).to(case.weight, copy=True)) for _ in "ab")

    def comparable(segment):
        tensors = contents(segment)
        of_weights = tensors.keys() & {"weight", CORRECTION.name}
        return tensors | {name: tensors[name].view(-1, BLOCK)[:, 1:] for name in of_weights}

    for step in range(8):
        general.weight[::BLOCK] = 1e-39  # a denormal makes its block rare, and changes no other bit
        grad = gradient(step).to(case.grad)
        kernel([(each, grad, case.hyper(**options)) for each in (passed, general)])
        assert_same_bits(comparable(passed), comparable(general))
