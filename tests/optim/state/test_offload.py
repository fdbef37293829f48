"""`offload` keeps a GPU's state in pinned host memory, and changes no bit."""

import copy
import gc
import pickle

import pytest
import torch
import torch.distributed as dist

import shardq8
from benchmarks import offload as benchmark
from benchmarks import shapes
from shardq8.optim.state.param_state import for_kernels
from tests import pretend_gpu, ranks
from tests.models import Awkward, assert_identical, train


def assert_on_the_host(optimizer):
    stored = [pair for state in optimizer.state.values() for pair in for_kernels(state).items()]
    assert stored
    for name, values in stored:
        stays = name == "step" or name.endswith("_scales")
        assert values.is_cuda if stays else values.is_pinned() or not values.numel(), name


def _alone():
    for cls, dtype, options in [
        (shardq8.AdamW8bit, torch.bfloat16, {"master_weights": True}),
        (shardq8.AdamW8bit, torch.float32, {"backend": "reference", "codec": "dynamic"}),
        (shardq8.AdamW8bit, torch.bfloat16, {"codec": "lattice4"}),
        (shardq8.LAMB8bit, torch.float32, {"skip_nonfinite": True}),
    ]:
        modules = [first := Awkward(dtype), copy.deepcopy(first)]
        plain, offloaded = optimizers = [
            cls(module.parameters(), offload=offload, **options)
            for module, offload in zip(modules, (False, True), strict=True)
        ]
        for module, optimizer in zip(modules, optimizers, strict=True):
            train(module, optimizer, 2)
            with shardq8.moments(optimizer, module.huge) as state:
                state["exp_avg"][3] = 0
            optimizer.state[module.small]["exp_avg"] = torch.ones_like(module.small)
            optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
            train(module, optimizer, 1, first=2)
        assert_on_the_host(offloaded)
        assert_identical(offloaded.state_dict()["state"], plain.state_dict()["state"])

        modules[1], offloaded = pickle.loads(pickle.dumps((modules[1], offloaded)))
        plain.param_groups[0]["offload"] = True
        for module, optimizer in zip(modules, (plain, offloaded), strict=True):
            train(module, optimizer, 1, first=3)
            assert_on_the_host(optimizer)
        assert_identical(*(module.state_dict() for module in modules))
        plain.param_groups[0]["offload"] = False
        train(modules[0], plain, 1)
        assert all(values.is_cuda for values in for_kernels(plain.state[first.huge]).values())
    if pretend_gpu.is_plugged_in():
        _waits()


def _waits():
    """A pretend GPU finishes its work at once, so only the waits themselves can be seen."""
    module = Awkward()
    optimizer = shardq8.AdamW8bit(module.parameters(), offload=True)
    muon = shardq8.Muon8bit([module.huge], offload=True)
    train(module, optimizer, 1)
    muon.step()

    def waits(action):
        with pretend_gpu.watch() as seen:
            action()
        return sum(n for (_, line), n in seen.waits.items() if "pinned.py" in str(line))

    assert waits(optimizer.step) == waits(muon.step) == 0
    assert waits(optimizer.state_dict)
    assert waits(lambda: optimizer.state[module.small]["exp_avg"])
    del optimizer.state[module.huge]
    assert waits(optimizer.step), "its memory was freed"
    holder = [shardq8.AdamW8bit(module.parameters(), offload=True)]
    holder[0].step()
    gc.collect()
    assert waits(lambda: (holder.clear(), gc.collect()))


@pytest.mark.nccl
def test_it_changes_no_bit_and_the_host_waits_before_it_touches_the_state():
    ranks.run(_alone, 1, transport="nccl")


def _sharded(path, steps, offload, stage, layout):
    module = Awkward()
    optimizer = torch.optim.AdamW(module.parameters())
    model, _ = shardq8.shard(module, optimizer, stage, offload=offload)
    if steps[0]:
        shardq8.load(path, model, optimizer)
    for step in steps:
        for micro_batch in range(2):
            model(2 * step + micro_batch).backward()
        torch.nn.utils.clip_grad_value_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    if offload:
        assert_on_the_host(optimizer)
    done = shardq8.save(path, model, optimizer, layout, background=layout == "sharded")
    if done:
        done.result()
    dist.barrier(device_ids=[ranks.device().index])
    return module.state_dict()


def _two_legs(path):
    _sharded(path, [0], True, 2, "single")
    _sharded(path, [1], True, 2, "sharded")


def _last_leg(path):
    torch.manual_seed(0)
    expected = _sharded(path.with_name("unbroken"), [0, 1, 2], False, 2, "single")
    assert_identical(_sharded(path, [2], True, 1, "single"), expected)


@pytest.mark.nccl
def test_it_shards_and_resumes_on_another_number_of_ranks(tmp_path):
    ranks.run(_two_legs, 2, tmp_path / "ckpt", transport="nccl")
    ranks.run(_last_leg, 1, tmp_path / "ckpt", transport="nccl")


def test_the_pinned_memory_is_little_more_than_the_state():
    found = ranks.run_hollow(benchmark.peaks, 8, shapes.llama_7b(), True)
    assert found["formula"] <= found["host"] <= 1.05 * found["formula"]


def test_on_a_cpu_it_does_nothing():
    modules = [first := Awkward(), copy.deepcopy(first)]
    for module, offload in zip(modules, (False, True), strict=True):
        train(module, shardq8.AdamW8bit(module.parameters(), offload=offload), 2)
    assert_identical(*(module.state_dict() for module in modules))
