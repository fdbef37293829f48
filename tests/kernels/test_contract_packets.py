"""Every back end codes gradients and updates as docs/format.md says, checked in float64."""

import numpy
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from shardq8 import kernels
from shardq8.kernels import packets
from shardq8.kernels.packets import Call, Pass, Segment
from tests.kernels.harness import CPU, random, raw


def coder(backend, dtype=torch.float32):
    return kernels.kernel_for(backend.name, packets.Coder(dtype), backend.device)


def encoded(backend, values, step=0, phase=0):
    values, step = values.to(backend.device), torch.tensor(step, device=backend.device)
    sent = packets.empty(len(values) + -len(values) % 256, backend.device)
    run = Segment(values, 0, len(values), 0, step)
    coder(backend, values.dtype)(Call(Pass.ENCODE, [run], sent, phase))
    return sent


def read(sent):
    """The values, and the gap to the next code, by the format's description alone."""
    rows = sent.cpu().numpy().reshape(-1, 272)
    codes = rows[:, :256].copy().view("i1").reshape(-1, 32).astype("f8")
    scales = (rows[:, 256:].copy().view("<u2").astype("<u4") << 16).view("<f4").reshape(-1, 1)
    unit = scales.astype("f8") / 127**2
    values = numpy.where(codes == -128, numpy.nan, codes * abs(codes) * unit)
    return (torch.from_numpy(each).flatten() for each in (values, (2 * abs(codes) + 1) * unit))


def assert_coded(sent, exact):
    values, gaps = (each[: len(exact)] for each in read(sent))
    exact = exact.cpu().double()
    finite = exact.isfinite()
    assert values[~finite].isnan().all()
    assert ((values - exact).abs() <= 1.001 * gaps)[finite].all()
    assert not values[exact == 0].any()
    largest = torch.nn.functional.pad(exact.where(finite, 0).abs(), (0, -len(exact) % 32))
    largest = largest.view(-1, 32).amax(1).repeat_interleave(32)[: len(exact)]
    assert (gaps <= largest.clamp(min=2.0**-110) * 2.03 / 127)[finite].all(), "a scale is too large"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_each_pass_at_every_edge(backend, dtype):
    sizes = [1, 31, 33, 255, 256, 257, 0, 1000, backend.chunk + 300, *[5] * packets.MOST_ROWS]
    run, device = coder(backend, dtype), backend.device
    places = numpy.cumsum([0, *(size + -size % 256 for size in sizes)]).tolist()
    before = random((places[-1],), 0, dtype, device)
    # Every other run starts at an odd address.
    tensors = [random((size + at % 2,), 1 + at, dtype, device) for at, size in enumerate(sizes)]
    runs = [Segment(t, at % 2, sizes[at], places[at]) for at, t in enumerate(tensors)]
    exact = [each.values[each.start :].double() for each in runs]
    old = [before[each.place :][: each.count].double() for each in runs]
    sent = packets.empty(2 * places[-1], device)
    plain, changes = sent.view(2, -1)

    def part(row, each):
        return row[each.place // 256 * 272 :]

    run(Call(Pass.ENCODE, runs, plain))
    run(Call(Pass.ENCODE_CHANGE, runs, changes, before=before))
    for each, now, then in zip(runs, exact, old, strict=True):
        assert_coded(part(plain, each), now)
        assert_coded(part(changes, each), now - then)
        assert torch.equal(each.values[each.start :].double(), then)

    def assert_rounded_from(expected):
        for each in runs:
            wanted = expected[each.place :][: each.count].to(dtype)
            torch.testing.assert_close(each.values[each.start :].cpu(), wanted)

    run(Call(Pass.ADD, runs, changes))
    assert_rounded_from(before.cpu().double() + next(read(changes)))
    run(Call(Pass.MEAN, runs, sent, sources=2))
    assert_rounded_from((next(read(plain)) + next(read(changes))) / 2)
    for at, each in enumerate(tensors):
        assert at % 2 == 0 or each[0] == random(each.shape, 1 + at, dtype)[0]


def test_back_ends_agree_on_the_dither(backend):
    values, sent = random((3000,), 0), []
    for each in (backend, backend._replace(name="reference", device=CPU)):
        step = torch.tensor(2**33 + 7, device=each.device)
        sent.append(packets.empty(3072, each.device))
        run = Segment(values.to(each.device), 100, 2900, 0, step, origin=2**35 + 5)
        coder(each)(Call(Pass.ENCODE, [run], sent[-1], 2**31 + 9))
    assert (raw(sent[0]) != raw(sent[1])).sum() <= 2


def test_rounding_is_unbiased_over_steps_and_cancels_over_ranks(backend):
    values = random((512,), 0)

    def error(many):
        return (torch.stack([next(read(each)) for each in many]).mean(0) - values).norm()

    once = error([encoded(backend, values)])
    assert 0.002 < once / values.norm() < 0.015
    # Independent noise would give 1/8 and 1/2.8.
    assert error([encoded(backend, values, step) for step in range(64)]) < once / 16
    assert error([encoded(backend, values, 0, rank << 29) for rank in range(8)]) < once / 6


def test_what_is_not_finite_harms_no_neighbour(backend):
    values = random((600,), 0)
    values[[3, 70, 599]] = 0
    clean = next(read(encoded(backend, values)))
    values[[3, 70, 599]] = torch.tensor([torch.inf, torch.nan, -torch.inf])
    sent = encoded(backend, values)
    result = torch.empty(600, device=backend.device)
    coder(backend)(Call(Pass.MEAN, [Segment(result, 0, 600, 0)], sent))
    assert result.isnan().nonzero().flatten().tolist() == [3, 70, 599]
    torch.testing.assert_close(result.cpu().nan_to_num(), clean[:600].float())


def test_a_missing_gradient_is_zero_and_an_infinite_weight_stays(backend):
    run, sent = coder(backend), packets.empty(512, backend.device).fill_(0x55)
    run(Call(Pass.ENCODE, [Segment(None, 0, 300, 0)], sent))
    assert not next(read(sent)).any()
    weights = torch.full((512,), -torch.inf, device=backend.device)
    run(Call(Pass.ENCODE_CHANGE, [Segment(weights, 0, 512, 0)], sent, before=weights.clone()))
    run(Call(Pass.ADD, [Segment(weights, 0, 512, 0)], sent))
    assert weights.isneginf().all()


def test_any_floats_come_back_within_one_code(backend):
    normal = st.floats(width=32, allow_subnormal=False).filter(
        lambda x: not 3.38e38 < abs(x) < 1e39
    )

    @settings(max_examples=25, derandomize=True, deadline=None, database=None)
    @given(st.lists(normal, min_size=1, max_size=70), st.integers(0, 2**40))
    def holds(numbers, step):
        values = torch.tensor(numbers)
        assert_coded(encoded(backend, values, step), values)

    holds()
