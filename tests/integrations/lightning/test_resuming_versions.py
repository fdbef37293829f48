"""Resuming copes with checkpoints of other releases, and with a rename in Lightning."""

import random
from pathlib import Path
from unittest import mock

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils import data

from shardq8 import ShardQ8Strategy
from tests import ranks
from tests.integrations.lightning import loaders, resumes
from tests.integrations.lightning.common import Plain, fit, trainer
from tests.integrations.lightning.records import Records, train_on

FROZEN = Path(__file__).with_name("frozen")


class Small(pl.LightningModule):
    """The first release saved it on two ranks, on a SIGTERM after five batches."""

    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(2)), []

    def train_dataloader(self):
        return [data.DataLoader(range(56), 4, shuffle=True), loaders.Endless()]

    def training_step(self, batch):
        self.seen.append(
            (*(each.tolist() for each in batch), random.random(), torch.rand(()).item())
        )
        return self.weight.sum()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def _small(resume):
    resumes.quiet()
    for seed_with in (torch.manual_seed, random.seed):
        seed_with(dist.get_rank() + (5 if resume else 0))
    return train_on(None, -1, None, resume, Small())


def _with_and_without_a_stop():
    assert _small(FROZEN / "signal-v1.ckpt") == _small(None)[5:]


def test_a_signal_checkpoint_of_the_first_release_resumes_exactly():
    ranks.run(_with_and_without_a_stop, 2)


def test_a_checkpoint_without_a_bookmark_resumes_as_under_lightnings_own_strategy(tmp_path):
    def train(strategy, steps, resume=None):
        saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=3)
        fitted = trainer(strategy, 1, max_steps=steps, callbacks=[saver] * (resume is None))
        fitted.fit(module := Records(), data.DataLoader(range(20), 4), ckpt_path=resume)
        return module.seen

    train("auto", 3)
    path = tmp_path / "step=3.ckpt"
    with pytest.warns(UserWarning, match="not resumable"):
        assert train(ShardQ8Strategy(), 8, path) == train("auto", 8, path)


@pytest.mark.parametrize(
    ("name", "feature"),
    [("_load_combined_loader_states", "resuming where"), ("_broadcast_sigterm_tensor", "stopping")],
)
def test_a_rename_in_lightning_costs_one_feature_and_names_the_version(name, feature):
    loops = pl.loops._FitLoop if "loader" in name else pl.loops._TrainingEpochLoop
    method = getattr(loops, name)

    def renamed(function):
        code = function.__code__
        names = tuple("_renamed" if each == name else each for each in code.co_names)
        return type(function)(code.replace(co_names=names), function.__globals__)

    caller = "setup_data" if "loader" in name else "advance"
    with (
        mock.patch.multiple(loops, create=True, _renamed=method),
        mock.patch.object(loops, caller, renamed(getattr(loops, caller))),
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.delattr(loops, name)
        with pytest.warns(UserWarning, match=f"For {feature}.*'{name}'.*{pl.__version__}") as said:
            assert fit(Plain(), ShardQ8Strategy(), 1).global_step == 8
    assert sum("private name" in str(each.message) for each in said) == 1
