"""On every back end, infinite, zero and denormal weights fare as they do under torch.optim."""

import pytest
import torch

from shardq8.codecs import CORRECTION
from shardq8.codecs.rounding import corrected
from tests.kernels.cases import ALL, Case, over
from tests.kernels.harness import gradient, new_segment, random
from tests.kernels.oracle import spacing

SIZE, LR = 700, 0.25  # whole blocks and a short one
PLACES = torch.arange(3, SIZE, 19)


def segment_with(case, values, device):
    """The values lie among ordinary weights, in every lane of a register."""
    weight = random((SIZE,), 0, case.weight)
    weight[PLACES] = torch.tensor(values).repeat(len(PLACES))[: len(PLACES)].to(case.weight)
    return new_segment(case, weight.to(device))


def step_beside_torch(backend, case, segment, grad, decay):
    """Returns our weights and torch's, which it computes in float64."""
    theirs = segment.weight.cpu().double()
    theirs.grad, optimizer = grad.cpu().double(), case.oracle(theirs, LR)
    optimizer.param_groups[0]["weight_decay"] = decay
    optimizer.step()
    backend.kernel(case)([(segment, grad, case.hyper(LR, weight_decay=decay))])
    ours = segment.weight.cpu()
    if case.corrected:
        ours = corrected(ours, segment.state[CORRECTION.name].cpu())
    return ours.double(), theirs


def assert_within_rounding(ours, theirs, case):
    finite = theirs.isfinite()
    torch.testing.assert_close(ours[~finite], theirs[~finite], equal_nan=True)
    limit = spacing(theirs, case.weight) + 1e-5 * theirs.abs()
    limit[theirs.abs() > 1e-30] += 1e-5
    assert ((ours - theirs).abs() <= limit)[finite].all()


def decays_apart_from_the_gradient(case):
    optimizer = case.oracle(torch.zeros(1))
    return optimizer.defaults.get("decoupled_weight_decay", getattr(optimizer, "DECOUPLED", False))


@over(ALL)
@pytest.mark.parametrize("decay", [0.0, 0.5])
def test_infinite_and_zero_weights(backend, case, decay):
    segment = segment_with(case, [-torch.inf, torch.inf, 0.0, -0.0], backend.device)
    infinite, grad = segment.weight.isinf().cpu(), gradient(case, segment, 0)
    grad[PLACES[::3]] = 0
    ours, theirs = step_beside_torch(backend, case, segment, grad, decay)
    assert_within_rounding(ours, theirs, case)
    if decay and not decays_apart_from_the_gradient(case):
        return  # the gradient itself is infinite, in torch too

    for step in range(1, 3):
        grad = gradient(case, segment, step)
        backend.kernel(case)([(segment, grad, case.hyper(LR, weight_decay=decay))])
    assert torch.equal(segment.weight.cpu()[infinite].double(), theirs[infinite])
    assert segment.weight.cpu()[~infinite].isfinite().all()
    state = case.variant.codec.decode(case.variant.rule, segment.state)
    assert all(values.isfinite().all() for values in state)


@over(ALL)
def test_denormal_weights_are_kept_and_decay(backend, case):
    info = torch.finfo(case.weight)
    values = [info.tiny * info.eps, -info.tiny / 2, info.tiny, -0.0, info.tiny / 16]
    for decay in (0.0, 2.0) if decays_apart_from_the_gradient(case) else (0.0,):
        segment = segment_with(case, values, backend.device)
        before, grad = segment.weight.cpu().double(), gradient(case, segment, 0)
        grad[PLACES] = 0
        ours, theirs = step_beside_torch(backend, case, segment, grad, decay)
        assert torch.equal(theirs[PLACES], before[PLACES] * (1 - LR * decay))
        assert_within_rounding(ours, theirs, case)
        representable = PLACES[theirs[PLACES].to(case.weight) == theirs[PLACES]]
        assert torch.equal(ours[representable], theirs[representable])


@over([Case("sgd", "fp32")])
def test_momentum_passes_on_an_infinite_gradient(backend, case):
    segment = segment_with(case, [1.0], backend.device)
    grad = gradient(case, segment, 0)
    grad[PLACES] = torch.inf
    assert_within_rounding(*step_beside_torch(backend, case, segment, grad, 0.0), case)
