"""Nothing that a job repeats leaves a tensor in a cycle, where only Python's collector frees it.

The collector knows nothing of a tensor's size, and large jobs often turn it off.
"""

import functools
import gc

import lightning.pytorch as pl
import pytest
import torch

import shardq8
from shardq8.parallel.fsdp.tensors import Replaced
from tests import ranks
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
    """The first call may end what an earlier model left behind, so the second one counts."""
    action()
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        action()
        gc.collect()
        held = filter(torch.is_tensor, gc.get_referents(*gc.garbage))
        return sum(each.nbytes for each in held if not isinstance(each, Replaced))  # no memory
    finally:
        gc.set_debug(0)
        gc.garbage.clear()


def _in_a_plain_loop(folder, options):
    harness.quieten()
    gc.freeze()  # which makes the collections quick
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


def _under_lightning(folder):
    left = []

    class Saves(pl.Callback):
        def on_train_epoch_end(self, trainer, _):
            left.append(_bytes_left_in_cycles(lambda: trainer.save_checkpoint(folder / name)))

    gc.freeze()
    for name, stage in (("single", 1), ("sharded", 2), ("single", 3), ("sharded", 3)):
        strategy = shardq8.ShardQ8Strategy(stage=stage, checkpoint_layout=name)
        fit(Plain(), strategy, max_epochs=1, callbacks=[Saves()])
    return left


def test_a_trainers_saves_leave_none(on_ranks, tmp_path):
    assert on_ranks(_under_lightning, 2, tmp_path) == [[0] * 4] * 2
