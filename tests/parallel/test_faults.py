import contextlib
import copy
import os
import signal
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardq8
from tests import ranks
from tests.models import assert_identical, mlp
from tests.optim.placement.common import logged
from tests.strict_collectives import strict_collectives


def _shard(module, lr=0.1, **options):
    return shardq8.shard(module, torch.optim.AdamW(module.parameters(), lr), **options)


def _disagree(stage):
    rank = dist.get_rank()
    cases = {
        r"'2.weight' of shape \[3, 70\].*rank 1 has .*\[4, 70\]": (mlp(64, 70, 3 + rank), {}),
        r"nothing more, where rank 1 has parameter '2.weight'": (mlp(*[64] * (2 + rank)), {}),
        r"rank 1 has frozen parameter '0.weight'": (mlp(9, 9).requires_grad_(rank == 0), {}),
        r"stage=1, where rank 1 has stage=2": (mlp(9, 9), {"stage": 1 + rank}),
        r"codec='lattice'.*codec='fp32'": (mlp(9, 9), {"codec": ["lattice", "fp32"][rank]}),
        r"lr=0.1 in param group 0.*lr=1.1": (mlp(9, 9), {"lr": 0.1 + rank}),
        r"lattice state.*fp32 state": (mlp(70, 70), {"fp32_state": ["0"] * rank}),
    }
    for message, (module, options) in cases.items():
        with pytest.raises(ValueError, match=message):
            _shard(module, **{"stage": stage, **options})


@pytest.mark.parametrize("stage", [1, 2])
def test_ranks_that_disagree_fail_at_set_up_with_the_first_difference(on_devices, stage):
    on_devices(_disagree, 2, stage)


def _refusals():
    module = mlp(64, 70, 3)
    with pytest.raises(TypeError, match="needs an optimizer, not a generator"):
        shardq8.shard(module, module.parameters())
    with pytest.raises(ValueError, match=r"parameter 0 \(shape \[5\]\) is not among"):
        shardq8.shard(module, shardq8.AdamW8bit([nn.Parameter(torch.zeros(5))]))
    with pytest.warns(UserWarning, match="not among") if dist.get_rank() == 0 else nullcontext():
        shardq8.shard(module, torch.optim.AdamW([nn.Parameter(torch.zeros(5))]))
    with pytest.raises(TypeError, match="already data-parallel"):
        _shard(nn.parallel.DistributedDataParallel(mlp(4, 4)))
    model, optimizer = _shard(module)
    model(torch.randn(2, 64)).sum().backward()
    optimizer.step()
    for partial in (optimizer.state_dict, lambda: copy.deepcopy(optimizer)):
        with pytest.raises(RuntimeError, match="shardq8.save"):
            partial()
    with pytest.raises(RuntimeError, match="equally many batches"):
        model.join()
    assert_identical(copy.deepcopy(model).state_dict(), model.state_dict())


def test_refusals_leave_the_model_usable():
    ranks.run(_refusals, 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stage": 4}, "stage must be 1, 2 or 3"),
        ({"stage": True}, "stage must be 1, 2 or 3"),
        ({"codec": "int4"}, "Unknown codec"),
        ({"bucket_cap_mb": 0}, "positive"),
        ({"stage": 2, "dim": 1}, "has no 'dim'"),
        ({"codex": "fp32"}, "codex"),
        ({"fp32_state": ["embed*"]}, r"'embed\*' matches no parameter"),
        ({"fp32_state": [nn.Embedding]}, "matches no parameter"),
        ({"fp32_state": [3]}, "module types and name patterns"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        _shard(mlp(4, 4), **options)


@pytest.mark.parametrize("selector", ["0", "0.w*", ["0.weight"], nn.Embedding])
def test_fp32_state_keeps_what_it_selects(selector):
    module = nn.Sequential(nn.Embedding(100, 70), nn.Linear(70, 70, bias=False))
    model, optimizer = _shard(module, fp32_state=selector)
    model(torch.arange(3)).sum().backward()
    optimizer.step()
    codecs = {entry["name"]: entry["codec"] for entry in optimizer.state_dict()["state"].values()}
    assert codecs == {"0.weight": "fp32", "1.weight": "lattice"}


def test_a_launch_without_a_process_group_is_refused(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(RuntimeError, match="init_process_group"):
        _shard(mlp(4, 4))


@pytest.mark.parametrize(
    "misuse",
    [
        lambda p: p.grad.sum(),
        lambda p: p.grad.clone(),
        lambda p: p.grad.abs().max(),
        lambda p: p.grad.norm(1),
        lambda p: p.grad.norm(dim=0),
        lambda p: p.grad[0],
        lambda p: setattr(p.grad, "data", torch.zeros_like(p)),
        lambda p: p.grad.add_(p),
        lambda p: p.grad.mul_(torch.ones_like(p)),
        lambda p: p.data.add_(p.grad),
        lambda p: torch.cat([p.grad, p.grad]),
        lambda p: p.grad.clamp_(-1, 1).norm(),
        lambda p: torch.optim.SGD([p], lr=1).step(),
    ],
)
def test_using_a_stage_2_gradient_as_a_whole_one_raises(misuse):
    model, _ = _shard(mlp(4, 4), stage=2)
    model(torch.randn(2, 4)).sum().backward()
    with pytest.raises(RuntimeError, match="grad_norm.*full_tensor.*stage=1"):
        misuse(model.module[0].weight)


def test_stage_2_refuses_to_step_on_gradients_that_were_never_reduced():
    model, optimizer = _shard(mlp(4, 4), stage=2)
    before = copy.deepcopy(model.module.state_dict())
    for synced_first in (False, True):
        if synced_first:
            model(torch.randn(2, 4)).sum().backward()
        with model.no_sync():
            model(torch.randn(2, 4)).sum().backward()
        with pytest.raises(RuntimeError, match="no_sync"):
            optimizer.step()
    assert_identical(model.module.state_dict(), before)


def _steps_without_ddp():
    model, optimizer = _shard(module := mlp(4, 4), stage=1)
    before = copy.deepcopy(module.state_dict())
    inputs = torch.full((2, 4), 1.0 + dist.get_rank(), device=ranks.device())
    for call, context in ((module, contextlib.nullcontext), (model, model.no_sync)):
        with context():
            call(inputs).sum().backward()
        with pytest.raises(RuntimeError, match="through the model that shard returned"):
            optimizer.step()
        optimizer.zero_grad()
    assert_identical(module.state_dict(), before)

    reference = torch.optim.AdamW((copied := copy.deepcopy(module)).parameters(), lr=0.1)
    for each, its_optimizer in ((copied, reference), (module, optimizer)):
        each(inputs).sum().backward()
        for param in each.parameters():
            dist.all_reduce(param.grad)
        its_optimizer.step()
    torch.testing.assert_close(module.state_dict(), copied.state_dict())
    module(inputs).sum().backward()
    model(inputs).sum().backward()  # which reduces both passes
    optimizer.step()


def test_stage_1_steps_only_on_gradients_that_the_ranks_have_averaged(on_devices):
    on_devices(_steps_without_ddp, 2)


def _one_dies(stage):
    model, optimizer = _shard(mlp(64, 70, 3), stage=stage)
    model(torch.randn(2, 64)).sum().backward()
    if dist.get_rank() == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(RuntimeError) as caught:
        optimizer.step()
    return str(caught.value)


@pytest.mark.parametrize("stage", [1, 2])
def test_a_dead_rank_ends_the_job(stage):
    survivor, dead = ranks.run(_one_dies, 2, stage, may_die=True)
    assert "Connection" in survivor
    assert dead is None


def _break_the_rules(rule):
    gather = "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"
    with pytest.raises(AssertionError, match=rule), strict_collectives():  # noqa: PT012
        lane, rows = torch.ones(4), torch.zeros(8)
        if rule == "different calls":
            (dist.all_reduce if dist.get_rank() else lambda t: dist.broadcast(t, 0))(lane)
        work = getattr(dist, gather)(rows, lane, async_op=True)
        assert rows.isnan().all()
        if rule == "input changed":
            lane += 1
            work.wait()


@pytest.mark.parametrize("rule", ["input changed", "never awaited", "different calls"])
def test_the_strict_double_catches_what_it_claims_to(rule):
    ranks.run(_break_the_rules, 2, rule)


def _announced(stage):
    module = mlp(64, 70, 3)
    ours = shardq8.SGD8bit(module[2].parameters(), momentum=0.9, backend="reference")
    with logged() as lines:
        shardq8.shard(
            module, [torch.optim.Adam(module[0].parameters()), ours], stage, codec="dynamic"
        )
    return lines


def test_rank_0_says_in_one_line_what_became_of_the_job():
    line = "shardq8: Adam -> Adam8bit (dynamic), SGD8bit (fp32); stage {}; {}; back end {}"
    kernels = "cpu and reference"
    assert ranks.run(_announced, 2, 2) == [[line.format(2, "2 ranks over gloo", kernels)], []]
    assert _announced(1) == [line.format(1, "1 rank", kernels)]
