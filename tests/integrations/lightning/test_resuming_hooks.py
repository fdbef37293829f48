"""Callbacks and a module's own hooks carry on when a Trainer resumes within an epoch."""

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import GradientAccumulationScheduler, ModelCheckpoint
from torch.utils import data

from shardq8 import ShardQ8Strategy
from tests.integrations.lightning.common import trainer
from tests.integrations.lightning.records import Records, train_on
from tests.models import assert_identical


def test_the_hooks_of_an_epoch_that_was_cut_short_come_in_pairs(tmp_path):
    train_on(data.DataLoader(range(16), 4), 2, tmp_path / "ckpt", module=(module := Records()))
    module.on_train_epoch_start = lambda: module.seen.append("start")
    module.on_train_epoch_end = lambda: module.seen.append("end")
    train_on(data.DataLoader(range(16), 4), 5, None, tmp_path / "ckpt", module)
    events = [each if isinstance(each, str) else each[1][0] for each in module.seen]
    assert events == [0, 4, "start", 8, 12, "end", "start", 0, "end"]


class Normed(pl.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = torch.nn.Sequential(torch.nn.Linear(1, 4), torch.nn.BatchNorm1d(4))

    def training_step(self, numbers):
        return self.net(numbers.view(-1, 1).float()).exp().mean()

    def on_train_epoch_end(self):
        self.zero_grad()  # or Lightning steps with these again in the batch norm's epoch

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.1)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)]


class SavesEachBatch(pl.Callback):
    def __init__(self, folder):
        self.folder = folder

    def on_train_batch_end(self, trainer, *arguments):
        trainer.save_checkpoint(self.folder / f"{trainer.current_epoch}-{arguments[-1]}")


def test_stochastic_weight_averaging_goes_on_within_each_of_its_epochs(tmp_path):
    def train(resume, *callbacks):
        averaging = pl.callbacks.StochasticWeightAveraging(0.01, 2, 3)
        fitted = trainer(ShardQ8Strategy(), 1, max_epochs=4, callbacks=[averaging, *callbacks])
        fitted.fit(module := Normed(), data.DataLoader(range(12), 4), ckpt_path=resume)
        return module.state_dict()

    unbroken = train(None, SavesEachBatch(tmp_path))
    for name in ("0-1", "1-0", "1-2", "2-1", "4-1"):  # epoch 4 only measures the batch norm
        assert_identical(train(tmp_path / name), unbroken)


class Hooked(Records):
    """It keeps a moving average in the last hook of a batch, and a list for the epoch's end."""

    def __init__(self):
        super().__init__()
        self.register_buffer("average", torch.zeros(()))
        self.losses = []

    def on_train_batch_end(self, outputs, *_):
        self.average.lerp_(outputs["loss"], 0.5)
        self.losses.append(outputs["loss"])

    def on_train_epoch_end(self):
        self.mean = torch.stack(self.losses).mean()


def test_the_modules_own_hooks_and_a_schedule_of_accumulation_carry_on(tmp_path):
    def train(module, resume=None):
        saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1)
        callbacks = [GradientAccumulationScheduler({0: 2})] + ([] if resume else [saver])
        train_on(data.DataLoader(range(16), 4), -1, None, resume, module, callbacks=callbacks)
        return module.state_dict()

    unbroken = train(Hooked())
    assert_identical(train(Hooked(), tmp_path / "step=1.ckpt"), unbroken)
    with pytest.warns(UserWarning, match="Hooked.on_train_epoch_end failed.*non-empty"):
        assert_identical(train(Hooked(), tmp_path / "step=2.ckpt"), unbroken)


def test_a_hook_that_resets_the_loops_starts_the_data_afresh(tmp_path):
    train_on(data.DataLoader(range(16), 4), 6, tmp_path / "ckpt")
    fresh = {"fit_loop": trainer("auto", 1).fit_loop.state_dict()}
    for change in (lambda saved: saved.pop("loops"), lambda saved: saved.update(loops=fresh)):
        module = Records()
        module.on_load_checkpoint = change
        seen = train_on(data.DataLoader(range(16), 4), 1, None, tmp_path / "ckpt", module)
        assert seen == [(0, [0, 1, 2, 3])]


def test_a_finder_of_the_learning_rate_runs_the_loop_within_the_loop(tmp_path):
    class Finder(pl.callbacks.LearningRateFinder):
        def on_fit_start(self, *_):
            pass

        def on_train_epoch_start(self, trainer, module):
            if trainer.current_epoch == 1:
                self.lr_find(trainer, module)

    def train(strategy):
        module = Records()
        module.lr, finder = 0.1, Finder(num_training_steps=3, update_attr=False)
        fitted = trainer(strategy, 1, callbacks=[finder], default_root_dir=tmp_path)
        fitted.fit(module, data.DataLoader(range(16), 4))
        return module.seen

    assert train(ShardQ8Strategy()) == train("auto")
