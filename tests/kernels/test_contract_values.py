"""Every back end computes what torch.optim does."""

import pytest
import torch

from shardq8.codecs.dynamic import code_book
from shardq8.kernels import reference
from tests.kernels.cases import (
    ADAMW,
    ALL,
    EACH_CODEC,
    HALF_WEIGHTS,
    LATTICE4,
    LR,
    RULES,
    Case,
    over,
)
from tests.kernels.harness import (
    assert_same_segments,
    gradient,
    new_segment,
    random,
    random_segment,
    train,
)
from tests.kernels.oracle import checked_step, spacing

STOCHASTIC = [case for case in HALF_WEIGHTS if case.stochastic]


def check_steps(backend, case, shapes, steps):
    segments = [random_segment(case, shape, backend.device) for shape in shapes]
    for step in range(steps):
        grads = [gradient(case, segment, step) for segment in segments]
        checked_step(backend.kernel(case), case, segments, grads)


@over(ALL)
def test_each_step_matches_torch_at_block_and_tile_edges(backend, case):
    sizes = [0, 1, 3, 127, 128, 129, 255, 256, 257, 1023, 1024, 1025, 2500]
    check_steps(backend, case, [(), (3, 0, 5), *[(size,) for size in sizes]], steps=3)


@over(EACH_CODEC)
def test_each_step_matches_torch_at_chunk_edges(backend, case, monkeypatch):
    monkeypatch.setattr(reference, "_CHUNK", backend.chunk)
    sizes = [backend.chunk - 1, backend.chunk, backend.chunk + 1, 2 * backend.chunk + 257]
    check_steps(backend, case, [(size,) for size in sizes], steps=2)


@over(LATTICE4)
def test_lattice4_limits_large_updates_on_every_grid(backend, case):
    """Late in a job, gradients jump to between 1 and 1,000 times their size."""
    segment = random_segment(case, (2500,), backend.device)
    places = torch.arange(2500)
    sizes = 2.0 ** (places % 32 / 32 * (places // 32 % 8) ** 2 / -2)
    stored = case.variant.codec.encode(case.variant.rule, [0.3 * sizes, sizes**2], 0, 1)
    assert len((stored["exp_avg_sq_scales"] & 7).unique()) >= 6
    for name, values in stored.items():
        segment.state[name].copy_(values)
    segment.state["step"].fill_(5000)
    jumps = 1000 ** torch.rand(2500, generator=torch.Generator().manual_seed(0))
    for step in range(3):
        grad = sizes * jumps * random((2500,), step).sign()
        checked_step(backend.kernel(case), case, [segment], [grad.to(backend.device, case.grad)])


@over([Case(rule, "fp32") for rule in RULES])
def test_fp32_state_follows_a_whole_run_of_torch(backend, case):
    segment = random_segment(case, (700,), backend.device)
    exact = segment.weight.cpu().double()
    optimizer = case.oracle(exact)
    for step in range(40):
        exact.grad = gradient(case, segment, step).cpu().double()
        optimizer.step()
    train(backend.kernel(case), case, [segment], steps=40)

    torch.testing.assert_close(segment.weight.cpu().double(), exact, rtol=5e-6, atol=1e-6)
    rule = case.variant.rule
    state = rule.to_torch([segment.state[slot.name].cpu().double() for slot in rule.slots])
    for name, ours in zip(rule.torch_names, state, strict=True):
        torch.testing.assert_close(ours, optimizer.state[exact][name], rtol=1e-5, atol=1e-7)


@over(EACH_CODEC)
def test_indices_and_steps_beyond_32_bits(backend, case):
    # All rows share their memory, and the run is the last. A truncated index would shift it.
    rows, width = 2**23 + 1, 768
    weight = random((width,), 0, device=backend.device).expand(rows, width)
    segment = new_segment(case, weight, start=(rows - 1) * width)
    segment.state["step"].fill_(2**32 + 5)
    for step in range(2):
        grad = random((width,), 1 + step, device=backend.device)
        checked_step(backend.kernel(case), case, [segment], [grad])


@over(EACH_CODEC)
def test_zero_gradients_move_nothing(backend, case):
    segment = random_segment(case, (600,), backend.device)
    before = segment.weight.clone()
    hyper = case.hyper(weight_decay=0)
    train(backend.kernel(case), case, [segment], 3, hyper, lambda _, grad: torch.zeros_like(grad))
    assert torch.equal(segment.weight, before)


@pytest.mark.parametrize(
    ("dtype", "on_device"), [(torch.float32, True), (torch.float32, False), (torch.float64, True)]
)
def test_a_tensor_learning_rate_is_read_at_each_step(backend, dtype, on_device):
    kernel = backend.kernel(ADAMW)
    by_tensor, by_number = ([random_segment(ADAMW, (300,), backend.device)] for _ in range(2))
    lr = torch.zeros((), dtype=dtype, device=backend.device if on_device else "cpu")
    hyper = ADAMW.hyper(lr)
    for value in (LR, 3 * LR):
        lr.fill_(value)
        train(kernel, ADAMW, by_tensor, 1, hyper)
        train(kernel, ADAMW, by_number, 1, ADAMW.hyper(value))
    assert_same_segments(by_tensor, by_number)


@over(STOCHASTIC)
@pytest.mark.parametrize("start", [1.25, -0.3, 3e-6], ids=["positive", "negative", "tiny"])
def test_stochastic_rounding_is_unbiased(backend, case, start):
    """Adam moves by lr under a constant gradient: here a tenth of the weights' spacing."""
    weight = torch.full((2048,), start, dtype=case.weight, device=backend.device)
    before = weight.cpu().double()
    gap = float(spacing(before[0], case.weight))
    segment, hyper = new_segment(case, weight), case.hyper(gap / 10, weight_decay=0)

    def gaps_moved_after(steps):
        train(backend.kernel(case), case, [segment], steps, hyper, lambda _, g: torch.ones_like(g))
        return (before - weight.cpu().double()) / gap

    moved = gaps_moved_after(1)
    assert set(moved.tolist()) == {0, 1}
    assert moved.mean() == pytest.approx(0.1, abs=0.003)
    moved = gaps_moved_after(39)
    assert moved.mean() == pytest.approx(4, abs=0.02)
    # Each weight, too: noise that ignored the step would move some always and the rest never.
    assert (moved - 4).abs().max() <= 2


@over(STOCHASTIC)
def test_weight_noise_follows_index_step_and_seed(backend, case):
    def weights(kernel, device, seed):
        segment = new_segment(case, random((3000,), 0, case.weight, device), start=256, seed=seed)
        segment.state["step"].fill_(11)
        return train(kernel, case, [segment], steps=1)[0].weight.cpu()

    expected = weights(reference.load(case.variant), "cpu", seed=2**40 + 3)
    assert (weights(backend.kernel(case), backend.device, 2**40 + 3) != expected).sum() <= 6
    assert (weights(backend.kernel(case), backend.device, 2**40 + 4) != expected).sum() > 300


def test_the_dynamic_kernel_rounds_to_the_nearest_code_in_every_decade(backend):
    """With both betas at zero, the moments are the gradient and its square."""
    case = Case("adamw", "dynamic")
    grad = torch.logspace(-8, 0, 64 * 256).view(256, 64).t().contiguous()
    grad[::2] *= -1
    grad[:, 0], grad[:, 1] = 0, 1  # every block's scale is 1
    grad = grad.view(-1)
    segment = random_segment(case, grad.shape, backend.device)
    backend.kernel(case)([(segment, grad.to(backend.device), case.hyper(betas=(0, 0)))])

    for name, exact, signed in [("exp_avg", grad, True), ("exp_avg_sq", grad * grad, False)]:
        codes = segment.state[f"{name}_codes"].cpu().long()
        distances = (exact.double()[:, None] - code_book(signed).double()).abs()
        if not signed:
            distances[exact > 0, 0] = torch.inf
        excess = distances[torch.arange(len(codes)), codes] - distances.amin(dim=1)
        assert (excess <= 1e-6 * exact.abs()).all()
        assert len(codes.unique()) == 256
