"""On every back end, the bits depend on neither layout, nor cuts, nor company, nor threads."""

import itertools
import sys

import pytest
import torch

from shardq8.kernels import cpu
from shardq8.kernels.interface import PLAIN, Segment
from tests.kernels.cases import ADAMW, ALL, EACH_CODEC, EACH_DTYPE, LR, over
from tests.kernels.harness import (
    CPU,
    Backend,
    assert_same_bits,
    assert_same_segments,
    contents,
    gradient,
    new_segment,
    random,
    random_segment,
    raw,
    train,
)

SHAPE = (5, 7, 3, 13)
SIZE = 5 * 7 * 3 * 13
FILLER = 77
# Each picks a view of SHAPE out of a larger, flat buffer.
LAYOUTS = {
    "dense": lambda flat: flat[64 : 64 + SIZE].view(SHAPE),
    "misaligned": lambda flat: flat[65 : 65 + SIZE].view(SHAPE),
    "transposed": lambda flat: flat[64 : 64 + SIZE].view(SHAPE[::-1]).permute(3, 2, 1, 0),
    "channels_last": lambda flat: flat[64 : 64 + SIZE].view(5, 3, 13, 7).permute(0, 3, 1, 2),
    "sliced": lambda flat: flat[: 6 * 7 * 4 * 27].view(6, 7, 4, 27)[1:, :, :3, 1::2],
}


def laid_out(values, layout):
    buffer = values.new_full((4 * SIZE,), FILLER)
    return LAYOUTS[layout](buffer).copy_(values), buffer


@over([*EACH_CODEC, *EACH_DTYPE])
def test_any_layout_gives_the_dense_bits_and_touches_nothing_else(backend, case):
    kernel = backend.kernel(case)
    (expected,) = train(kernel, case, [random_segment(case, SHAPE, backend.device)], steps=2)

    for weight_layout, grad_layout in itertools.product(LAYOUTS, repeat=2):
        weight, buffer = laid_out(random(SHAPE, 0, case.weight, backend.device), weight_layout)
        placement = weight.data_ptr(), weight.stride()
        segment = new_segment(case, weight)
        for step in range(2):
            grad, grad_buffer = laid_out(gradient(case, segment, step), grad_layout)
            grad_before = grad_buffer.clone()
            kernel([(segment, grad, case.hyper())])
            assert torch.equal(grad_buffer, grad_before)

        assert_same_segments([segment], [expected])
        assert (weight.data_ptr(), weight.stride()) == placement
        assert torch.equal(buffer, laid_out(expected.weight, weight_layout)[1])


@over(EACH_CODEC)
@pytest.mark.parametrize("margin", [64, 1], ids=["aligned", "misaligned"])
def test_state_may_be_a_view_and_its_neighbours_are_untouched(backend, case, margin):
    kernel, expected = backend.kernel(case), random_segment(case, (1100,), backend.device)
    buffers = {
        name: torch.nn.functional.pad(values.view(-1), (margin, margin), value=FILLER)
        for name, values in expected.state.items()
    }
    state = {name: buffer[margin:-margin] for name, buffer in buffers.items()}
    segment = Segment(expected.weight.clone(), state, case.variant, 0, 1100, expected.seed)
    train(kernel, case, [segment])
    train(kernel, case, [expected])

    assert_same_segments([segment], [expected])
    for buffer in buffers.values():
        assert (buffer[:margin] == FILLER).all()
        assert (buffer[-margin:] == FILLER).all()


def test_a_broadcast_gradient(backend):
    kernel, row = backend.kernel(ADAMW), random((50,), 1, device=backend.device)
    ours, expected = (random_segment(ADAMW, (9, 50), backend.device) for _ in range(2))
    kernel([(ours, row.expand(9, 50), ADAMW.hyper())])
    kernel([(expected, row.repeat(9, 1), ADAMW.hyper())])
    assert_same_segments([ours], [expected])


def run_of(segment, grad):
    return grad.reshape(-1)[segment.start : segment.start + segment.count].clone()


GRADIENT_FORMS = {
    "whole": lambda segment, grad: grad,
    "whole, transposed": lambda segment, grad: grad.t().contiguous().t(),
    "flat run": run_of,
    "flat run, strided": lambda segment, grad: run_of(segment, grad).repeat_interleave(2)[::2],
}


@over(ALL)
@pytest.mark.parametrize("transposed", [False, True], ids=["dense", "transposed"])
def test_any_cut_into_runs_gives_the_same_bits(backend, case, transposed):
    kernel, shape, block = backend.kernel(case), (53, 47), case.variant.codec.block
    (whole,) = train(kernel, case, [random_segment(case, shape, backend.device)], steps=2)
    size = whole.count
    edges = [0, 0, block, 4 * block, 4 * block, size // block * block, size, size]

    for arrange in GRADIENT_FORMS.values():
        weight = random(shape, 0, case.weight, backend.device)
        weight = weight.t().contiguous().t() if transposed else weight
        runs = [new_segment(case, weight, *run) for run in itertools.pairwise(edges)]
        train(kernel, case, runs, steps=2, arrange=arrange)

        fields = case.variant.fields()
        joined = {f.name: torch.cat([run.state[f.name] for run in runs]) for f in fields}
        for run in runs:
            assert_same_bits(
                {**joined, "weight": weight, "step": run.state["step"]}, contents(whole)
            )


@over(EACH_CODEC)
def test_a_run_leaves_the_rest_of_its_parameter_alone(backend, case):
    weight = random((2000,), 0, device=backend.device)
    before = weight.clone()
    train(backend.kernel(case), case, [new_segment(case, weight, 256, 1024)])
    assert (weight != before).nonzero().view(-1).tolist() == list(range(256, 1024))


def test_many_segments_in_one_call_match_a_call_each(backend):
    """More segments than a CUDA block has threads, with their own steps and groups."""
    kernel, hypers = backend.kernel(ADAMW), [ADAMW.hyper(), ADAMW.hyper(3 * LR, eps=0.1)]

    def work():
        for index in range(150):
            size = backend.chunk + 5 if index == 70 else index % 5 * (index + 20)
            segment = random_segment(ADAMW, (size,), backend.device)
            segment.state["step"].fill_(index)
            yield segment, gradient(ADAMW, segment, index), hypers[index // 3 % 2]

    together, apart = list(work()), list(work())
    kernel(together)
    for item in apart:
        kernel([item])
    assert_same_segments([item[0] for item in together], [item[0] for item in apart])
    assert [int(item[0].state["step"]) for item in together] == list(range(1, 151))


def test_no_work_and_only_empty_segments(backend):
    kernel = backend.kernel(ADAMW)
    kernel([])
    (segment,) = train(kernel, ADAMW, [random_segment(ADAMW, (0,), backend.device)], steps=2)
    assert int(segment.state["step"]) == 2


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@over([ADAMW, EACH_DTYPE[0]])
@pytest.mark.parametrize("threading", ["reference", "torch's pool", "pthreads"])
def test_any_thread_count_gives_the_same_bits(case, threading, set_threads, monkeypatch):
    kernel = Backend("reference" if threading == "reference" else "cpu", CPU, cpu.CHUNK).kernel(
        case
    )
    if threading == "pthreads":
        monkeypatch.setattr(cpu, "_torch_thread_pool", lambda: None)
    weights = [random((size,), 0, case.weight) for size in (5 * cpu.CHUNK + 77, 0, 300)]
    grads = [random(weight.shape, 1, case.grad) for weight in weights]
    grads[0][:5000] *= 1e-38  # every thread must treat denormals alike
    grads[0][-5000:] *= 1e-38

    def result(threads):
        set_threads(threads)
        segments = [new_segment(case, weight.clone()) for weight in weights]
        for _ in range(2):
            kernel([(*pair, case.hyper()) for pair in zip(segments, grads, strict=True)])
        return segments

    expected = result(1)
    for threads in (2, 5):
        assert_same_segments(result(threads), expected)


@pytest.mark.skipif(not torch.backends.openmp.is_available(), reason="needs OpenMP")
@pytest.mark.skipif(sys.platform != "linux", reason="needs GNU OpenMP")
def test_the_cpu_kernel_finds_torchs_thread_pool():
    assert cpu._torch_thread_pool()


def test_the_callers_denormals_survive_a_step(backend):
    train(backend.kernel(ADAMW), ADAMW, [random_segment(ADAMW, (300,), backend.device)], steps=1)
    assert raw(torch.tensor(1e-30) * 1e-10).any()


def test_a_plan_serves_later_steps_a_range_of_rows_at_a_time(backend):
    kernel, sizes = backend.kernel(ADAMW), (300, 0, backend.chunk + 5, 129)
    ours, expected = ([random_segment(ADAMW, (n,), backend.device) for n in sizes] for _ in "ab")
    start = kernel.plan([(each, gradient(ADAMW, each, 9), 0) for each in ours])
    for step in range(3):
        grads = [gradient(ADAMW, each, step) for each in ours]
        update = start(grads, [ADAMW.hyper()], PLAIN)
        for rows in ((2, 4), (1, 2), (0, 1)):
            update(*rows)
    assert_same_segments(ours, train(kernel, ADAMW, expected))
