"""Stage 3 puts no whole model on the card unasked, and says so where it must."""

import argparse
import warnings

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import EMAWeightAveraging
from torch import nn

import shardq8
from benchmarks import offload
from tests import ranks
from tests.integrations.lightning import common as lightning
from tests.parallel.fsdp import harness

pytestmark = [pytest.mark.nccl, pytest.mark.keeps_ranks]
DEPTH = 10
MODEL_BYTES = DEPTH * 64 * 64 * 4


def _layers():
    return nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(DEPTH)))


class Deep(lightning.Plain):
    def __init__(self):
        super().__init__()
        self.net = _layers()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, weight_decay=0.5)


class OnMeta(Deep):
    def __init__(self):
        super().__init__()
        del self.net

    def configure_model(self):
        if not hasattr(self, "net"):
            with torch.device("meta"):
                self.net = _layers()


class PeakAfterSetup(pl.Callback):
    def setup(self, *_, **__):
        self.bytes = torch.cuda.max_memory_allocated()


def _averaged(cls, **options):
    """Returns the average, and how far the card's peak had risen after `setup` and after `fit`."""
    module, callbacks = cls(), [EMAWeightAveraging(decay=0.5), probe := PeakAfterSetup()]
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    strategy = shardq8.ShardQ8Strategy(**options)
    lightning.fit(module, strategy, callbacks=callbacks, max_steps=2, limit_val_batches=0)
    rises = probe.bytes - before, torch.cuda.max_memory_allocated() - before
    assert all(param.is_cuda for param in callbacks[0]._average_model.parameters())
    return harness.snapshot(module), *rises


def _averages():
    harness.quieten()
    expected, at_setup, _ = _averaged(Deep, stage=1)
    assert at_setup >= MODEL_BYTES, "Lightning copies the model to the card"
    found, at_setup, _ = _averaged(Deep, stage=3)
    torch.testing.assert_close(found, expected)
    assert at_setup < MODEL_BYTES / DEPTH
    found, _, in_all = _averaged(Deep, stage=3, offload="all")
    torch.testing.assert_close(found, expected)
    assert in_all < MODEL_BYTES
    found, _, in_all = _averaged(OnMeta, stage=3, offload="all")
    assert all(values.isfinite().all() and values.any() for values in found.values())
    assert in_all < MODEL_BYTES


def test_lightnings_average_is_never_whole_on_the_card(run_ranks):
    run_ranks(_averages, 2, transport="nccl")


def _warnings_for(net, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        shardq8.shard(net, [], 3, **options)
    return [str(each.message) for each in caught if "blocks=" in str(each.message)]


def _two_ends():
    return nn.Sequential(nn.Linear(64, 64, bias=False), nn.Conv1d(64, 64, 1, bias=False))


def _without_blocks():
    harness.quieten()
    small = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    assert not _warnings_for(_two_ends())
    assert not _warnings_for(_two_ends(), offload="all", blocks=[nn.Linear, nn.Conv1d])
    assert not _warnings_for(_two_ends(), offload="all", blocks=[])
    assert not _warnings_for(nn.Sequential(nn.Embedding(999, 2), _layers()[:2]), offload="all")
    nets = _two_ends(), nn.ModuleDict({"large": nn.Linear(64, 64), "small": small})
    return [message for net in nets for message in _warnings_for(net, offload="all")]


def test_weights_that_cannot_stream_are_reported_once_with_their_size(run_ranks):
    (none, few), elsewhere = run_ranks(_without_blocks, 2, transport="nccl")
    assert "all of this model's weights are in no block" in none
    assert "64.00 KiB" in none
    assert "most of this model's weights" in few
    assert not elsewhere


def _after_cpu():
    harness.quieten()
    for options in ({}, {"offload": "all"}):
        model, _ = harness.Job(3, **options).wrap(harness.Net())
        inputs = harness.batch(0).cpu()
        on_the_card = model(inputs)
        assert on_the_card.is_cuda
        torch.testing.assert_close(model.cpu()(inputs), on_the_card.cpu())
        torch.testing.assert_close(model.to(ranks.device())(inputs), on_the_card)


def test_inputs_follow_a_model_that_has_left_the_card(run_ranks):
    run_ranks(_after_cpu, 2, transport="nccl")


def test_the_benchmark_for_real_cards_runs(capsys):
    offload.print_times(argparse.Namespace(width=128, seconds=0))
    _, *rows = capsys.readouterr().out.splitlines()
    assert [row.split("  ")[0] for row in rows] == ["True", "all", "all, overlap_step"]
    assert all("32,768" in row for row in rows)
