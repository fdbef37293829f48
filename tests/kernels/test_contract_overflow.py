"""On every back end, a wild gradient harms only its own weight."""

import pytest
import torch

from shardq8.rules import Layerwise
from tests.kernels.cases import ALL, HALF_WEIGHTS, over
from tests.kernels.harness import gradient, new_segment, random_segment

SIZE = 1100
VICTIMS = [0, 200, 511, SIZE - 1]  # in whole blocks, and in the short last one


def has_second_moment(case):
    return not all(slot.signed for slot in case.variant.rule.slots)


# Where nothing is squared, a huge finite gradient is only an outlier: see tests/optim.
WILD = [
    *((case, wild) for case in ALL for wild in (float("nan"), float("inf"), -float("inf"))),
    *((case, wild) for case in filter(has_second_moment, ALL) for wild in (1e21, -3e38)),
]


@pytest.mark.parametrize(("case", "wild"), WILD, ids=str)
def test_a_wild_gradient_harms_only_its_own_weight(backend, case, wild):
    kernel, variant = backend.kernel(case), case.variant
    ours, calm = (random_segment(case, (SIZE,), backend.device) for _ in range(2))
    start = calm.weight.cpu().double()
    others = torch.ones(SIZE, dtype=torch.bool)
    others[VICTIMS] = False

    for step in range(5):
        grad = gradient(case, calm, step)
        kernel([(calm, grad, case.hyper())])
        if step == 1:
            grad = grad.index_put((~others,), torch.tensor(wild).to(grad))
        kernel([(ours, grad, case.hyper())])
        if step == 1:
            if not isinstance(variant.rule, Layerwise):  # whose norms lose the victims
                assert torch.equal(ours.weight.cpu()[others], calm.weight.cpu()[others])
            # As in torch, the fault must show.
            if case.rule_name == "radam" and grad.isinf().any():  # it starts as plain momentum
                assert ours.weight[VICTIMS].isinf().all()
            elif grad.isnan().any() or (has_second_moment(case) and grad.isinf().any()):
                assert ours.weight[VICTIMS].isnan().all()

    # A block that loses a member may take another scale, and so round differently.
    actual, expected = (segment.weight.cpu().double()[others] for segment in (ours, calm))
    assert (actual - expected).norm() <= 0.02 * (expected - start[others]).norm()
    for values in variant.codec.decode(variant.rule, ours.state):
        assert values.cpu()[others].isfinite().all()


@over(HALF_WEIGHTS)
def test_a_step_of_zero_keeps_every_16_bit_weight(backend, case):
    patterns = torch.arange(-(2**15), 2**15).to(torch.int16).view(case.weight)
    before = patterns[~patterns.isnan()]
    segment = new_segment(case, before.to(backend.device, copy=True))
    backend.kernel(case)([(segment, gradient(case, segment, 0), case.hyper(lr=0.0))])
    assert torch.equal(segment.weight.cpu(), before)


@over([case for case in HALF_WEIGHTS if case.weight == torch.float16])
def test_an_fp16_weight_overflows_to_infinity(backend, case):
    weight = torch.tensor([65504, -65504, 1], dtype=torch.float16, device=backend.device)
    grad = -weight.sign().to(case.grad)
    backend.kernel(case)([(new_segment(case, weight), grad, case.hyper(100.0, weight_decay=0))])
    assert weight.tolist() == pytest.approx([float("inf"), -float("inf"), 101], abs=0.07)
