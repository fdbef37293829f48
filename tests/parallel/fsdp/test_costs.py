"""What stage 3 holds, sends and waits for, on pretend GPUs."""

import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardq8
from benchmarks import host_cost
from shardq8.cli import estimate
from shardq8.comm.group import Group
from tests import pretend_gpu, ranks
from tests.parallel.fsdp import harness
from tests.parallel.fsdp.habits.writes import Clip, Distilled
from tests.parallel.fsdp.harness import Job, Net, batch, train

pytestmark = pytest.mark.nccl
DEPTH, WIDTH = 32, 4096


def _steady_steps():
    """Returns the waits for the device and the meetings of a step, for each kind of model."""
    harness.quieten()
    found = {}
    follow = lambda ours, theirs: ours.data.lerp_(theirs.data, 0.1)  # noqa: E731
    makers = {"plain": Net, "scalars": Clip, "frozen teacher": lambda: Distilled(follow)}
    makers["unused teacher"] = lambda: Distilled(follow).requires_grad_()
    for name, make in makers.items():
        model, optimizer = Job(3).wrap(make())
        x = batch(0)
        for _ in range(4):
            meeting = mock.patch.object(Group, "meet", side_effect=Group.meet, autospec=True)
            with pretend_gpu.watch() as seen, meeting as meet:
                for _ in range(2):
                    with torch.autocast("cuda", torch.bfloat16):
                        loss = model(x).square().mean()
                    loss.backward()
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.grad_norm()
                optimizer.step()
                optimizer.zero_grad()
        found[name] = dict(seen.waits), meet.call_count
    return found


def _lets_go():
    model, optimizer = Job(3).wrap(Clip())
    train(model, optimizer)
    rows = weakref.ref(model.module.layers[0].linear.weight._local_tensor)
    del model, optimizer
    ranks.free_dropped_models(ranks.device())
    return rows() is None


def _steady_and_freed():
    return _steady_steps(), _lets_go()


def test_a_steady_step_waits_for_nothing_and_a_dropped_model_is_freed():
    for steps, is_freed in ranks.run(_steady_and_freed, 2, transport="nccl"):
        assert steps.pop("unused teacher") == ({}, 2), "ranks compare what they used on the host"
        assert steps == dict.fromkeys(steps, ({}, 0))
        assert is_freed


def _peaks_and_bytes(stages):
    """Of a model of 32 equal blocks, with next to no activations."""
    harness.quieten()
    found = {}
    for stage, is_mixed in ((stage, mixed) for stage in stages for mixed in (False, True)):
        ranks.free_dropped_models("cuda")
        before = torch.cuda.memory_allocated()
        layers = (nn.Linear(WIDTH, WIDTH, bias=False, device="cuda") for _ in range(DEPTH))
        net = nn.Sequential(*layers)
        model, optimizer = shardq8.shard(net, torch.optim.AdamW(net.parameters()), stage)
        x = torch.empty(1, WIDTH, device="cuda", requires_grad=True)
        for _ in range(3):
            with pretend_gpu.watch() as seen:
                for _ in range(2):  # the second pass finds the gradients of the first
                    with torch.autocast("cuda", torch.bfloat16, is_mixed):
                        loss = model(x).sum()
                    loss.backward()
                optimizer.step()
                optimizer.zero_grad()
        found[stage, is_mixed] = seen.peak_bytes[0] - before, _bytes_sent(model, x, is_mixed)
        del net, model, optimizer, loss
    return found


def _peak_with_two_views():
    net = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, False, device="cuda") for _ in range(DEPTH)))
    model, _ = shardq8.shard(net, torch.optim.AdamW(net.parameters()), 3)
    x = torch.empty(1, WIDTH, device="cuda")
    with pretend_gpu.watch() as seen:
        (model(x) - model(x)).sum().backward()
    return seen.peak_bytes[0] / (DEPTH * WIDTH**2)


def test_two_forward_passes_before_one_backward_hold_no_whole_gradients():
    assert ranks.run_hollow(_peak_with_two_views, 8) < 2, "whole ones take 4 bytes a parameter"


def test_a_clipped_step_runs_on_64_ranks_with_one_collective_for_all_norms():
    (cost,) = ranks.run_hollow(host_cost.costs, 64, "gpt2", ["stage 3"], 1).values()
    blocks = len(host_cost.MODELS["gpt2"][0])
    # Each block is gathered twice and reduced once. One more finds the unused parameters.
    assert (cost.collectives, cost.waits) == (3 * blocks + 1 + 1, 0)


def _bytes_sent(model, x, is_mixed):
    sizes = []

    def counting(collective):
        def counted(*args, **kwargs):
            tensors = [each for each in (*args, *kwargs.values()) if torch.is_tensor(each)]
            sizes.append(max(each.nbytes for each in tensors))
            return collective(*args, **kwargs)

        return counted

    names = ("all_gather_single", "reduce_scatter_single")
    with mock.patch.multiple(dist, **{name: counting(getattr(dist, name)) for name in names}):
        with torch.autocast("cuda", torch.bfloat16, is_mixed):
            loss = model(x).sum()
        loss.backward()
    return sum(sizes) / (DEPTH * WIDTH**2)


def test_plan_is_near_the_peaks_and_autocast_sends_8_bytes_a_parameter():
    count, size = DEPTH * WIDTH**2, 8
    found = ranks.run_hollow(_peaks_and_bytes, size, (1, 2, 3))
    for (stage, is_mixed), (peak, _) in found.items():
        job = estimate.Job(count, 4 * count, 4 * WIDTH**2, size, 80 << 30, autocast=is_mixed)
        planned = estimate.Setting(f"stage {stage}").device_bytes(job)
        assert 0.85 * planned < peak <= planned, (stage, is_mixed, peak / count, planned / count)
    assert (found[3, False][1], found[3, True][1]) == (12, 8)
    assert found[3, True][0] <= found[3, False][0]
