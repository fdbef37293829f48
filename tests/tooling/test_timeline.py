"""The pretend GPU's clocks and counts of bytes agree with cases that were worked by hand."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st

import shardq8
from tests import pretend_gpu, ranks
from tests.pretend_gpu import timeline

MB = 10**6
SLOW = timeline.Hardware(
    memory=MB, host_memory=MB / 2, bus=MB / 4, nvlink=MB, network=MB / 10, launch=0, latency=0
)
"""On this machine a megabyte of device memory takes one second."""


def _megabytes(count, dtype=torch.float32):
    return torch.empty(count * MB // dtype.itemsize, dtype=dtype, device="cuda")


def _pinned_megabyte():
    return torch.empty(MB // 4, pin_memory=True)


def _operators():
    first, second, half = _megabytes(2), _megabytes(2), _megabytes(1, torch.bfloat16)
    return {
        "copy": lambda: first.copy_(second),
        "cast": lambda: half.copy_(first),
        "in place": lambda: first.div_(8),
        "out": lambda: torch.mul(first, 0.5, out=second),
        "new result": lambda: first + second,
        "fill": first.zero_,
        "strided": lambda: first[::2].copy_(second[:1].expand(MB // 4)),
        "norm": first.norm,
        "foreach copy": lambda: torch._foreach_copy_([first], [second]),
        "foreach add": lambda: torch._foreach_add_([first], [second]),
        "foreach norm": lambda: torch._foreach_norm([first, second]),
        "view": lambda: torch.empty_like(first).view(2, -1).t(),
        "collective": lambda: dist.all_reduce(first),
        "torch's step": _stepper(torch.optim.AdamW, fused=True),
        "our step": _stepper(shardq8.AdamW8bit),
    }


def _stepper(kind, **options):
    param = torch.nn.Parameter(_megabytes(4))
    param.grad = torch.empty_like(param)
    (optimizer := kind([param], **options)).step()
    return optimizer.step


def _overlapped_collective():
    data = _megabytes(8)
    pretend_gpu.compute("first", 1)
    pending = dist.all_reduce(data, async_op=True)
    pretend_gpu.compute("beside it", 4)
    pending.wait()
    pretend_gpu.compute("last", 1)


def _two_streams_of_one_communicator():
    buffers = [(_megabytes(8), _megabytes(1)) for _ in range(2)]
    for whole, own in buffers:
        with torch.cuda.stream(torch.cuda.Stream()):
            dist.all_gather_single(whole, own)
    torch.cuda.synchronize()


def _an_event_in_the_middle():
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        pretend_gpu.compute("awaited", 2)
        event = side.record_event()
        pretend_gpu.compute("not awaited", 5)
    torch.cuda.current_stream().wait_event(event)
    pretend_gpu.compute("last", 1)


def _a_round_trip_through_the_host():
    data, host = _megabytes(1), _pinned_megabyte()
    host.copy_(data, non_blocking=True)
    torch.cuda.synchronize()
    host.zero_()
    data.copy_(host, non_blocking=True)


def _an_upload_beside_a_collective():
    data, host = _megabytes(1), _pinned_megabyte()
    pending = dist.broadcast(_megabytes(1), 0, async_op=True)
    data.copy_(host, non_blocking=True)
    pending.wait()


def _work_on_another_thread():
    with pretend_gpu.following_workers(), ThreadPoolExecutor(1) as worker:
        _pinned_megabyte().zero_()
        first, second = (worker.submit(_pinned_megabyte().zero_) for _ in range(2))
        pretend_gpu.compute("at once", 1)
        first.exception()
        pretend_gpu.compute("after the first", 1)
        second.result()
        pretend_gpu.compute("after the second", 1)


def _coalesced():
    with dist._coalescing_manager():
        for _ in range(2):
            dist.all_gather_single(_megabytes(8), _megabytes(1))


def _across_nodes():
    pair, _ = dist.new_subgroups_by_enumeration([[rank, rank + 4] for rank in range(4)])
    data = _megabytes(8)
    dist.all_reduce(data)
    dist.all_reduce(data, group=pair)
    dist.all_to_all_single(_megabytes(8), data)


_PROGRAMS = (
    _overlapped_collective,
    _two_streams_of_one_communicator,
    _an_event_in_the_middle,
    _a_round_trip_through_the_host,
    _an_upload_beside_a_collective,
    _work_on_another_thread,
    _coalesced,
    _across_nodes,
)


def _watch_all():
    seen = {}
    for name, work in (_operators() | {each.__name__: each for each in _PROGRAMS}).items():
        torch.cuda.synchronize()
        with pretend_gpu.watch() as seen[name]:
            work()
    return seen, [list(each.members) for each in pretend_gpu.communicators()]


@pytest.fixture(scope="module")
def watched():
    return ranks.run_hollow(_watch_all, 8)


def test_each_operator_moves_the_bytes_that_it_reads_and_writes(watched):
    expected = {"copy": 4, "cast": 3, "in place": 4, "out": 4, "new result": 6, "fill": 2}
    expected |= {"strided": 1, "norm": 2, "foreach copy": 4, "foreach add": 6, "foreach norm": 4}
    # Of a million fp32 weights, AdamW reads the gradient, and updates the weight and the state.
    expected |= {"view": 0, "collective": 0, "torch's step": 4 + 8 + 16, "our step": 4 + 8 + 4.0625}
    found = {name: watched[0][name].device_bytes.total() / MB for name in expected}
    assert found == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize(
    ("program", "changes", "expected"),
    [
        # A ring of eight sends 7/8 of the data, and an all-reduce does that twice.
        (_overlapped_collective, {}, [(0, 1), (1, 15), (1, 5), (15, 16)]),
        (_overlapped_collective, {"nvlink": 7 * MB}, [(0, 1), (1, 3), (1, 5), (5, 6)]),
        (_overlapped_collective, {"launch": 2}, [(2, 3), (4, 18), (6, 10), (18, 19)]),
        (_two_streams_of_one_communicator, {"latency": 1}, [(0, 8), (8, 16)]),
        (_coalesced, {"latency": 1}, [(0, 15)]),
        (_work_on_another_thread, {}, [(0, 2), (2, 4), (4, 6), (2, 3), (4, 5), (6, 7)]),
        (_an_event_in_the_middle, {}, [(0, 2), (2, 7), (2, 3)]),
        (_a_round_trip_through_the_host, {}, [(0, 4), (4, 6), (6, 10)]),
        (_an_upload_beside_a_collective, {}, [(0, 1), (0, 4)]),
        (_an_upload_beside_a_collective, {"nvlink": None}, [(0, 4), (0, 8)]),
        # A node sends the ring's 14 MB, then 8 for each of four pairs, then half of 4 x 8.
        (_across_nodes, {"node": 4}, [(0, 140), (140, 460), (460, 620)]),
    ],
)
def test_work_starts_and_ends_when_it_should(watched, program, changes, expected):
    seen, members = watched
    spans = timeline.play(seen[program.__name__].log, SLOW._replace(**changes), members)
    assert [(round(span.start, 6), round(span.end, 6)) for span in spans] == expected


def test_a_wait_is_blamed_on_what_was_awaited(watched):
    seen, members = watched
    last = timeline.play(seen[_overlapped_collective.__name__].log, SLOW, members)[-1]
    assert (last.idle, last.awaited) == (10, "all_reduce")


@settings(derandomize=True, max_examples=50)
@given(st.lists(st.tuples(st.integers(0, 30), st.integers(1, 8)), max_size=10))
def test_a_link_gives_each_transfer_the_first_free_seconds(transfers):
    link, taken = timeline.Link(bandwidth=1, least_queued=0), set()
    for start, size in transfers:
        own = [second for second in range(start, 200) if second not in taken][:size]
        taken.update(own)
        assert link.carry(start, size) == own[-1] + 1
