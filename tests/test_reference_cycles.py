"""Nothing that a job repeats leaves a tensor in a cycle, where only Python's collector frees it.

The collector knows nothing of a tensor's size, and large jobs often turn it off.
"""

import contextlib
import functools
import gc
import itertools
import os

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist

import shardq8
from shardq8.integrations.lightning.saving.preemption import StopVote
from tests import ranks
from tests.checkpoint.common import full_disk
from tests.integrations.lightning.common import Plain, fit
from tests.parallel.fsdp import harness

pytestmark = pytest.mark.keeps_ranks

SETTINGS = [
    {"stage": 1, "offload": True},
    {"stage": 2, "overlap_step": True, "compress": True},
    {"stage": 3, "activation_checkpointing": True},
    {"stage": 3, "offload": "all", "overlap_step": True},
]


def _bytes_left_in_cycles(action):
    """A leak grows with every call. What one sets up, or gloo holds for a moment, does not."""
    action()
    with _without_the_collector():
        alive = [_bytes_alive()]
        for _ in range(3):
            action()
            alive.append(_bytes_alive())
    return max(min(after - before for before, after in itertools.pairwise(alive)), 0)


@contextlib.contextmanager
def _without_the_collector():
    gc.collect()
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def _bytes_alive():
    """Only what was made since `gc.freeze` counts, which keeps this quick."""
    return sum(each.nbytes for each in gc.get_objects() if type(each) is torch.Tensor)


def _in_a_plain_loop(folder, options):
    harness.quieten()
    gc.freeze()
    net = harness.Net().to(ranks.device())
    optimizer = torch.optim.AdamW(net.parameters())
    model, optimizer = shardq8.shard(net, optimizer, min_8bit_size=0, **options)

    def step():
        for micro_batch in range(2):
            model(harness.batch(micro_batch)).sum().backward()
        torch.nn.utils.clip_grad_norm_(net.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()

    def save_and_load(layout, *optimizers):
        shardq8.save(folder / layout, model, *optimizers, layout=layout)
        shardq8.load(folder / layout, model, *optimizers)

    def save_in_background():
        shardq8.save(folder / "later", model, optimizer, "sharded", background=True).result()

    def look():
        with shardq8.gathered(model):
            pass
        with shardq8.moments(optimizer, net.last.weight):
            pass

    actions = {
        "step": step,
        "single": functools.partial(save_and_load, "single", optimizer),
        "sharded": functools.partial(save_and_load, "sharded", optimizer),
        "safetensors": functools.partial(save_and_load, "safetensors"),
        "background": save_in_background,
        "look": look,
    }
    return {name: left for name, each in actions.items() if (left := _bytes_left_in_cycles(each))}


@pytest.mark.parametrize("options", SETTINGS, ids=str)
def test_steps_saves_and_loads_leave_none(on_ranks, tmp_path, options):
    assert on_ranks(_in_a_plain_loop, 2, tmp_path, options) == [{}, {}]


def _failing(folder, stage):
    harness.quieten()
    gc.freeze()
    net = torch.nn.Linear(harness.WIDTH, 1 << 16).to(ranks.device())
    model, optimizer = shardq8.shard(net, torch.optim.AdamW(net.parameters()), stage)
    harness.train(model, optimizer, steps=1)
    shardq8.save(damaged := folder / "damaged", model, optimizer, "sharded")
    if dist.get_rank() == 0:
        with max(damaged.rglob("*.safetensors")).open("r+b") as file:
            file.seek(-4, os.SEEK_END)
            file.write(b"junk")
    dist.barrier()

    def save(*arguments, **options):
        with full_disk(1 << 19):  # the file of the ranks' store is smaller
            if later := shardq8.save(folder / "new", model, *arguments, **options):
                later.result()

    def fail(call):
        with pytest.raises((OSError, shardq8.CheckpointError)) as caught:
            call()
        caught.value.itself = caught  # so that whatever the error holds is counted

    calls = {
        "single": lambda: save(optimizer),
        "sharded": lambda: save(optimizer, "sharded"),
        "background": lambda: save(optimizer, "sharded", background=True),
        "safetensors": lambda: save(layout="safetensors"),
        "load": lambda: shardq8.load(damaged, model, optimizer),
    }
    left = {name: _bytes_left_in_cycles(functools.partial(fail, calls[name])) for name in calls}
    return {name: size for name, size in left.items() if size}


@pytest.mark.parametrize("stage", [2, 3])
def test_nor_do_those_that_fail(on_ranks, tmp_path, stage):
    assert on_ranks(_failing, 2, tmp_path, stage) == [{}, {}]


def _under_lightning(folder):
    left = []

    class Saves(pl.Callback):
        def on_train_epoch_end(self, trainer, _):
            left.append(_bytes_left_in_cycles(lambda: trainer.save_checkpoint(folder / name)))

    gc.freeze()
    for name, stage in (("single", 1), ("sharded", 2), ("single", 3), ("sharded", 3)):
        strategy = shardq8.ShardQ8Strategy(stage=stage, checkpoint_layout=name)
        fit(Plain(), strategy, max_epochs=1, callbacks=[Saves()])
    with _without_the_collector():
        fit(Plain(), shardq8.ShardQ8Strategy(), max_epochs=1)
        assert StopVote not in map(type, gc.get_objects()), "it has a connection to the store"
    return left


def test_a_trainers_saves_leave_none(on_ranks, tmp_path):
    assert on_ranks(_under_lightning, 2, tmp_path) == [[0] * 4] * 2
