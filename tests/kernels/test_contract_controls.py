"""Every back end scales, skips and measures as the controls in its device's memory say."""

import itertools

import pytest
import torch

from shardq8.kernels import census
from shardq8.kernels.interface import Controls
from tests.kernels.cases import ADAMW, CORRECTED, Case, over
from tests.kernels.harness import (
    assert_same_segments,
    gradient,
    new_segment,
    random,
    random_segment,
    train,
)

LAMB = Case("lamb", "lattice")


def scalar(value, backend):
    return torch.tensor(float(value), device=backend.device)


@over([ADAMW, LAMB])
def test_the_clip_factor_and_loss_scale_act_on_the_gradient(backend, case):
    kernel = backend.kernel(case)
    ours, expected = (random_segment(case, (700,), backend.device) for _ in range(2))
    controls = Controls(scalar(0.375, backend), scalar(1024, backend), scalar(0, backend))
    for step in range(2):
        grad = gradient(case, ours, step)
        kernel([(ours, grad * 1024, case.hyper())], controls)
        kernel([(expected, grad * 0.375, case.hyper())])
    assert_same_segments([ours], [expected])


@over([ADAMW, LAMB, CORRECTED[0]])
@pytest.mark.parametrize("cause", ["found_inf", 0, 300, 699])
def test_a_skipped_step_changes_nothing(backend, case, cause):
    kernel = backend.kernel(case)
    ours, expected = (
        train(kernel, case, [random_segment(case, (n,), backend.device) for n in (0, 700, 50)], 1)
        for _ in range(2)
    )
    work = [(segment, gradient(case, segment, 1), case.hyper()) for segment in ours]
    if cause == "found_inf":
        kernel(work, Controls(found_inf=scalar(2, backend)))
    else:
        work[1][1][cause] = torch.nan if cause else -torch.inf
        controls = Controls(census=census.empty(1, backend.device), skips_nonfinite=True)
        kernel(work, controls._replace(measuring=True))
        kernel(work, controls)
    assert_same_segments(ours, expected)


def norms(backend, weight, grad, edges):
    """Without momentum or decay to add, LARS's first direction is the gradient."""
    case = Case("lars", "fp32")
    weight, counts = weight.to(backend.device), census.empty(1, backend.device)
    hyper, runs = case.hyper(weight_decay=0), itertools.pairwise([0, *edges, len(weight)])
    work = [(new_segment(case, weight, *run), grad.to(backend.device), hyper) for run in runs]
    backend.kernel(case)(work, Controls(census=counts, measuring=True))
    return census.norms(counts, 0)


@pytest.mark.parametrize("scale", [1e-30, 1e-9, 1.0, 2.0**5, 1e30])
def test_norms_are_accurate_and_do_not_depend_on_the_cuts(backend, scale):
    weight = random((3000,), 0) * torch.logspace(-6, 6, 3000) * scale
    grad = random((3000,), 1) * scale
    grad[7], grad[2000] = torch.nan, torch.inf
    whole = norms(backend, weight, grad, [])
    exact = [float(x.double().nan_to_num(0, 0).norm()) for x in (weight, grad)]
    assert whole == pytest.approx(exact, rel=1e-7, abs=0)
    assert norms(backend, weight, grad, [64, 192, 1088, 2944]) == whole


@over(CORRECTED)
def test_corrections_keep_every_16_bit_weight_through_a_step_of_zero(backend, case):
    patterns = torch.arange(-(2**15), 2**15, 7).to(torch.int16).view(case.weight)
    before = patterns[patterns.isfinite() & (patterns.float().abs() >= 2.0**-126)]
    segment = new_segment(case, before.to(backend.device, copy=True))
    # Halfway is left out: which neighbour holds it is a matter of convention.
    corrections = torch.randint(-16000, 32000, before.shape, dtype=torch.int16) // 8 * 8
    corrections[before.float().abs().frexp().mantissa == 0.5] = 0  # the spacing changes there
    corrections[before.float().abs() < 2.0**-100] = 0
    segment.state["weight_correction"].copy_(corrections)
    train(backend.kernel(case), case, [segment], 1, case.hyper(lr=0.0))
    assert torch.equal(segment.weight.cpu(), before)
    assert torch.equal(segment.state["weight_correction"].cpu(), corrections)
