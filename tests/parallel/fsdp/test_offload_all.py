"""`offload="all"` keeps weights, gradients and state on the host, and gives DDP's results."""

import copy
import functools
import io
import os
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardq8
from benchmarks import offload, shapes
from shardq8.optim.state.param_state import for_kernels
from shardq8.parallel import host
from tests import programs, ranks
from tests.integrations.lightning import common as lightning
from tests.models import assert_identical
from tests.parallel.fsdp import harness
from tests.parallel.fsdp.habits import HABITS
from tests.parallel.fsdp.late_steps import steps_only_when_awaited

ALL = {"stage": 3, "offload": "all"}


def _compare(habit, tolerance):
    expected = harness.snapshot(habit(harness.Job(0)))
    with steps_only_when_awaited():
        found = harness.snapshot(habit(harness.Job(3, offload="all", overlap_step=True)))
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance)


def _habits():
    harness.quieten()
    return harness.failures(
        (name, functools.partial(_compare, habit, tolerance))
        for name, (habit, stages, tolerance) in HABITS.items()
        if 3 in stages and os.getenv("HABIT", "") in name
    )


@pytest.mark.nccl
def test_every_habit_gives_ddps_result_also_while_a_step_is_running():
    harness.require_none(ranks.run(_habits, 2, transport="nccl", timeout=400))


def _net(dtype=torch.float32):
    torch.manual_seed(0)
    layers = (nn.Sequential(nn.Linear(70, 70), nn.Tanh()) for _ in range(3))
    net = nn.Sequential(nn.Linear(64, 70), *layers, nn.Linear(70, 3))
    net[2].requires_grad_(False)
    return net.to(dtype)


def _job(cls=torch.optim.AdamW, dtype=torch.float32, **options):
    """The model starts on the host only where it is offloaded, as one too large for the card."""
    net = _net(dtype) if options.get("offload") == "all" else _net(dtype).to(ranks.device())
    params = [p for p in net.parameters() if p.dim() == 2 or cls is not torch.optim.Muon]
    return shardq8.shard(net, cls(params, lr=0.01), **options)


def _train(model, optimizer, steps, clip=None, scaler=None):
    """Every rank has the same batches, so the result is the same on any number of them."""
    scaler, first = scaler or torch.GradScaler(enabled=False), next(model.parameters())
    for step in steps:
        generator = torch.Generator().manual_seed(step)
        for batch in torch.randn(2, 4, 64, generator=generator).to(first):
            scaler.scale(model(batch).float().square().mean()).backward()
        scaler.unscale_(optimizer)
        if clip == "torch":
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        elif clip == "ours":
            optimizer.clip_grad_norm_(0.1)
        scaler.step(optimizer)
        scaler.update()
        model.zero_grad()
    return harness.snapshot(model.module)


def _assert_on_the_host(model, optimizer):
    assert all(param.is_cuda and param._local_tensor.is_pinned() for param in model.parameters())
    stored = [
        values for state in optimizer.state.values() for values in for_kernels(state).values()
    ]
    assert stored
    assert all(values.is_cpu and not values.is_pinned() for values in stored)


def _with_other_options():
    """The CUDA kernel's last bits differ from the CPU's, so a few codes may too."""
    bf16 = {"dtype": torch.bfloat16}
    for options, how, tolerance in [
        ({"codec": "fp32"}, {"clip": "torch"}, 1e-5),
        ({"skip_nonfinite": True}, {"clip": "ours"}, 1e-3),
        ({"codec": "lattice4", "activation_checkpointing": True}, {}, 5e-3),
        ({**bf16, "master_weights": True}, {"clip": "torch"}, 5e-3),
        ({"cls": torch.optim.Muon, "codec": "fp32"}, {}, 1e-3),
        ({"cls": shardq8.LAMB8bit, "codec": "fp32"}, {}, 1e-5),
    ]:
        expected = _train(*_job(stage=3, **options), range(2), **how)
        found = _train(*(job := _job(**ALL, **options)), range(2), **how)
        torch.testing.assert_close(found, expected, atol=tolerance, rtol=0, msg=str(options))
        _assert_on_the_host(*job)
    unconverted = [_job(torch.optim.Adadelta, **each) for each in ({"stage": 1}, ALL)]
    torch.testing.assert_close(*(_train(*job, range(2)) for job in unconverted))
    scalers = [torch.GradScaler(init_scale=2.0**127, backoff_factor=2.0**-100) for _ in range(2)]
    expected = _train(*_job(stage=3, codec="fp32"), range(3), scaler=scalers[0])
    found = _train(*_job(**ALL, codec="fp32"), range(3), scaler=scalers[1])
    torch.testing.assert_close(found, expected)
    assert scalers[0].get_scale() == scalers[1].get_scale()


def _keeps_a_gradient_that_the_user_holds():
    model, optimizer = _job(**ALL)
    inputs, weight = torch.ones(1, 64, device=ranks.device()), model.module[0].weight
    model(inputs).sum().backward()
    kept, values = weight.grad, weight.grad.full_tensor()
    optimizer.zero_grad()
    model(2 * inputs).sum().backward()
    assert kept.full_tensor().equal(values)
    assert not weight.grad.full_tensor().equal(values)


def _leg(path, steps, layout, **options):
    model, optimizer = _job(codec="fp32", **options)
    if steps[0]:
        shardq8.load(path, model, optimizer)
    weights = _train(model, optimizer, steps)
    shardq8.save(path, model, optimizer, layout)
    return weights


def _lightning(folder, devices):
    options = {"gradient_clip_val": 0.1, "accumulate_grad_batches": 2}
    strategy = functools.partial(shardq8.ShardQ8Strategy, codec="fp32")
    lightning.fit(expected := lightning.Plain(), strategy(), devices, **options)
    first = lightning.fit(lightning.Plain(), strategy(**ALL), devices, max_epochs=1, **options)
    first.save_checkpoint(path := folder / f"lightning-{devices}.ckpt")
    resumed = lightning.fit(module := lightning.Plain(), strategy(**ALL), devices, path, **options)
    _assert_on_the_host(module, *resumed.optimizers)
    torch.testing.assert_close(harness.snapshot(module), harness.snapshot(expected))


def _on_two(folder):
    harness.quieten()
    _with_other_options()
    _keeps_a_gradient_that_the_user_holds()
    _leg(folder / "ckpt", [0], "single", stage=2)
    _leg(folder / "ckpt", [1], "sharded", **ALL)
    _lightning(folder, 2)


def _without_a_launcher(folder):
    harness.quieten()
    dist.destroy_process_group()
    _with_other_options()
    _keeps_a_gradient_that_the_user_holds()
    _leg(folder / "ckpt", [2], "sharded", **ALL)
    _leg(folder / "ckpt", [3], "single", **ALL)
    found = _leg(folder / "ckpt", [4], "single", offload=True)
    torch.testing.assert_close(found, _leg(folder / "unbroken", range(5), "single"))
    _lightning(folder, 1)

    model, optimizer = _job(**ALL)
    _train(model, optimizer, [0])
    torch.save((model.module.state_dict(), optimizer.state_dict()), file := io.BytesIO())
    weights, state = torch.load(io.BytesIO(file.getvalue()))
    again, its_optimizer = _job(**ALL)
    again.module.load_state_dict(weights)
    its_optimizer.load_state_dict(state)
    assert_identical(_train(again, its_optimizer, [1]), _train(model, optimizer, [1]))
    with shardq8.gathered(model):
        assert type(copy.deepcopy(model.module)[0].weight) is nn.Parameter
    with pytest.raises(ValueError, match="same as when this model was first sharded"):
        shardq8.shard(model.module, optimizer, 3)
    assert not dist.is_initialized()


@pytest.mark.nccl
def test_options_checkpoints_and_lightning_on_two_gpus_and_then_on_one(tmp_path):
    ranks.run(_on_two, 2, tmp_path, transport="nccl", timeout=400)
    ranks.run(_without_a_launcher, 1, tmp_path, transport="nccl", timeout=400)


@pytest.mark.parametrize("size", [1, 8])
def test_the_card_holds_four_blocks_and_the_host_six_bytes_a_parameter(size):
    found = ranks.run_hollow(offload.peaks, size, shapes.llama_7b()[:10], "all")
    assert found["card"] <= 1.1 * found["blocks"]
    assert found["formula"] <= found["host"] <= 1.1 * found["formula"]
    assert found["waits"] <= 3, "after forward, and for each direction after backward"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"offload": "all"}, "needs stage=3, and this is stage 1"),
        ({"stage": 3, "offload": "cpu"}, 'offload must be True, False or "all"'),
    ],
)
def test_a_wrong_use_names_the_right_one(options, message):
    with pytest.raises(ValueError, match=message):
        shardq8.ShardQ8Strategy(**options)
    with pytest.raises(ValueError, match="Pass it with stage=3"):
        shardq8.AdamW8bit([torch.zeros(1)], offload="all")


def test_too_little_host_memory_is_refused_with_the_figure_while_the_model_is_whole(monkeypatch):
    net = nn.Sequential(*(nn.Linear(1024, 1024, False, dtype=torch.bfloat16) for _ in range(2)))
    net[0].requires_grad_(False)
    optimizer = torch.optim.AdamW(net.parameters())
    monkeypatch.setattr(host, "memory_bytes", lambda: 8 << 20)
    with pytest.raises(MemoryError, match=r"needs 8.03 MiB .* 1 rank, and it has 8.00 MiB"):
        shardq8.shard(net, optimizer, **ALL)
    assert type(optimizer) is torch.optim.AdamW
    shardq8.shard(net, optimizer, **ALL, codec="lattice4", backend="reference")


THREADS = """
import os, psutil, torch
from shardq8.parallel import host
psutil.cpu_count, os.sched_getaffinity = lambda: 12, lambda pid: range(12)
host.use_share_of_cores(2)
print("threads", torch.get_num_threads())
"""


@pytest.mark.parametrize(("chosen", "threads"), [(None, 6), ("1", 1)])
def test_a_rank_takes_its_share_of_the_cores_unless_the_user_chose(chosen, threads):
    """A stand-in for torchrun does what it does: it sets the variable unless that is set."""
    launcher = (
        "import os, subprocess, sys; os.environ.setdefault('OMP_NUM_THREADS', '1');"
        f"sys.exit(subprocess.call([sys.executable, '-c', {THREADS!r}]))"
    )
    unset = () if chosen else ("env", "-u", "OMP_NUM_THREADS")
    variables = {"TORCHELASTIC_RUN_ID": "job", "LOCAL_WORLD_SIZE": "2"}
    assert f"threads {threads}" in programs.run(*unset, sys.executable, "-c", launcher, **variables)
