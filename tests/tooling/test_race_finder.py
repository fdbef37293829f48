"""Planted races are found, and the same code with its missing wait has none."""

import gc
import sys

import pytest
import torch
import torch.distributed as dist

import shardq8
from shardq8 import kernels
from shardq8.kernels import packets
from shardq8.optim import pinned
from tests import pretend_gpu, programs, ranks
from tests.pretend_gpu import races

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the GPUs here are real")
PLANTED = {}


def planted(message):
    """The function takes a side stream, and whether to do what prevents its race."""
    return lambda function: PLANTED.setdefault(function, message) and function


def _ones(*shape):
    return torch.ones(shape or 8192, device="cuda")


def _follow(side, is_safe=True):
    if is_safe:
        side.wait_stream(torch.cuda.current_stream())
    return torch.cuda.stream(side)


def _with_gradient(**options):
    weight = _ones().requires_grad_()
    weight.grad = _ones()
    optimizer = shardq8.AdamW8bit([weight], **options)
    optimizer.step()
    return weight, optimizer


@planted("aten::sum reads on stream")
def read_before_write(side, is_safe):
    values = _ones()
    with _follow(side, is_safe):
        values.sum()
    side.synchronize()


@planted("writes on the default stream")
def write_before_read(side, is_safe):
    values = _ones()
    with _follow(side):
        values.sum()
    if is_safe:
        torch.cuda.current_stream().wait_event(side.record_event())
    values.zero_()


@planted("aten::fill_ writes")
def event_recorded_too_early(side, is_safe):
    values = _ones()
    early = torch.cuda.current_stream().record_event()
    values.fill_(2)
    side.wait_event(torch.cuda.current_stream().record_event() if is_safe else early)
    with torch.cuda.stream(side):
        values.sum()
    side.synchronize()


@planted("aten::fill_ writes")
def interleaved_columns(side, is_safe):
    values = _ones(4, 8)
    with _follow(side):
        values[:, :4].fill_(2)
    values[:, 4 if is_safe else 3 :].fill_(3)


@planted("aten::sum reads freed memory")
def reuse_of_freed_memory(side, is_safe):
    values = _ones()
    with _follow(side):
        values.sum()
    if is_safe:
        values.record_stream(side)
    del values
    _ones()


@planted("aten::sum reads freed memory")
def reuse_of_a_resized_storage(side, is_safe):
    values = _ones()
    with _follow(side):
        values.sum()
    values.untyped_storage().resize_(0)
    if is_safe:
        torch.cuda.current_stream().wait_stream(side)
    _ones()


@planted("aten::fill_ writes freed memory")
def new_memory_used_on_another_stream(side, is_safe):
    _ones()
    values = torch.empty(8192, device="cuda")
    with _follow(side, is_safe):
        values.zero_()


@planted("while NCCL's all_reduce")
def result_read_early(_, is_safe):
    work = dist.all_reduce(values := _ones(), async_op=True)
    if is_safe:
        work.wait()
    values.sum()


@planted("while NCCL's all_gather reads")
def input_changed_in_flight(_, is_safe):
    work = dist.all_gather([_ones(), _ones()], values := _ones(), async_op=True)
    if is_safe:
        work.get_future().wait()
    values.zero_()


@planted("while NCCL's all_reduce")
def collective_awaited_on_another_stream(side, is_safe):
    work = dist.all_reduce(values := _ones(), async_op=True)
    with torch.cuda.stream(None if is_safe else side):
        work.wait()
    values.sum()


@planted("shardq8_step reads on the default stream")
def step_before_its_gradient(side, is_safe):
    weight, optimizer = _with_gradient()
    with _follow(side):
        weight.grad.fill_(2)
    if is_safe:
        torch.cuda.current_stream().wait_stream(side)
    optimizer.step()


@planted("while shardq8_step writes on stream")
def weight_read_during_the_step(side, is_safe):
    weight, optimizer = _with_gradient()
    with _follow(side):
        optimizer.step()
    if is_safe:
        side.synchronize()
    weight.sum()


@planted("shardq8_packets reads")
def encoding_too_early(side, is_safe):
    device = ranks.device()
    encode = kernels.kernel_for("cuda", packets.Coder(torch.float32), device)
    sent = packets.empty(256, device)
    torch.cuda.synchronize()
    values = _ones(256)
    with _follow(side, is_safe):
        encode(packets.Call(packets.Pass.ENCODE, [packets.Segment(values, 0, 256, 0)], sent))
    side.synchronize()


@planted("on the host while copy_ reads")
def pinned_source_changed(_, is_safe):
    pinned = torch.ones(8).pin_memory()
    pinned.to("cuda", non_blocking=not is_safe)
    pinned[2:].mul_(2)


@planted("on the host while copy_ writes")
def download_read_early(_, is_safe):
    pinned = _ones().to("cpu", non_blocking=True)
    if is_safe:
        torch.cuda.current_stream().record_event().synchronize()
    pinned.numpy()


@planted("shardq8_step reads on the host while copy_ writes")
def step_on_the_host_before_the_download(_, is_safe):
    weight = torch.ones(8192, requires_grad=True)
    weight.grad = torch.ones(8192).pin_memory()
    optimizer = shardq8.AdamW8bit([weight])
    optimizer.step()
    weight.grad.copy_(_ones(), non_blocking=not is_safe)
    optimizer.step()


@planted("pinned memory is freed while shardq8_step writes")
def offloaded_state_freed(_, is_safe):
    with pytest.MonkeyPatch.context() as patch:
        if not is_safe:
            patch.setattr(pinned, "wait_for", lambda gpu: None)
        _with_gradient(offload=True)
        gc.collect()
    torch.cuda.synchronize()


def _all_planted():
    torch.cuda.set_device(ranks.device())
    for plant, message in PLANTED.items():
        plant(torch.cuda.Stream(), True)
        torch.cuda.synchronize()
        with races.expected() as found:
            plant(torch.cuda.Stream(), False)
        assert any(message in race for race in found), (plant.__name__, found)
        torch.cuda.synchronize()


def test_each_planted_race_is_found_and_its_cure_is_accepted():
    ranks.run(_all_planted, 2, transport="nccl")


def _racing():
    weight_read_during_the_step(torch.cuda.Stream(), False)


def test_a_race_fails_a_run_of_ranks_and_names_the_line():
    message = r"found \d+ races:\n.*aten::sum reads.* at tooling/test_race_finder.py:\d+"
    with pytest.raises(AssertionError, match=message):
        ranks.run(_racing, 1, transport="nccl")
    with pytest.raises(AssertionError, match=message):
        ranks.run_hollow(_racing, 8)


def test_a_race_fails_a_whole_program():
    script = "import torch; x = torch.ones(8).cuda().zero_()\nwith torch.cuda.Stream(): x.sum()"
    with pytest.raises(AssertionError, match="found 1 races"):
        programs.run(sys.executable, "-c", script, **pretend_gpu.environment())
