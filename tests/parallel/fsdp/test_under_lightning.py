"""Users' habits under the Trainer give DDP's result at stage 3."""

import functools

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import (
    EMAWeightAveraging,
    ModelCheckpoint,
    StochasticWeightAveraging,
    WeightAveraging,
)
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.utils.data import DataLoader

import shardq8
from shardq8.optim.placement import dtensor
from tests import ranks
from tests.integrations.lightning.common import trainer
from tests.parallel.fsdp import harness
from tests.parallel.fsdp.habits.writes import Clip
from tests.parallel.fsdp.harness import WIDTH, Net, batch, snapshot

SAMPLES = torch.randn(24, WIDTH, generator=torch.Generator().manual_seed(0))


def _data():
    """Two steps, on the same samples whatever the number of ranks."""
    rank, size = dist.get_rank(), dist.get_world_size()
    return DataLoader(SAMPLES[rank::size], 12 // size)


class Module(pl.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net, self.seen = Clip(), []

    def training_step(self, x):
        return (self.net(x) - x).float().square().mean()

    def validation_step(self, x):
        self.seen.append(self.net(x).square().mean().clone())

    def predict_step(self, x, _, dataloader_idx=0):
        return self.net(x) if dataloader_idx else self.net.layers[1].linear(x)

    def configure_optimizers(self):
        trained = [param for param in self.parameters() if param.requires_grad]
        return torch.optim.AdamW(trained, lr=0.05, eps=0.01)


class Teaching(Module):
    def __init__(self):
        super().__init__()
        self.teacher = Clip().requires_grad_(False)

    def training_step(self, x):
        for ours, theirs in zip(self.teacher.parameters(), self.net.parameters(), strict=True):
            ours.lerp_(theirs.detach(), 0.25)
        self.log("norm", self.teacher.layers[0].linear.weight.norm())
        return (self.net(x) - self.teacher(x)).square().mean()

    def on_train_epoch_end(self):
        self.seen += [self.trainer.callback_metrics["norm"], self.net.layers[0](batch(0)).detach()]
        with shardq8.gathered(self.net):
            if self.global_rank == 0:
                self.seen.append(self.net(batch(1)).detach())


class Gan(Module):
    def __init__(self):
        super().__init__()
        self.judge, self.automatic_optimization = Net(), False

    def training_step(self, x):
        for optimizer, sign in zip(self.optimizers(), (1, -1), strict=True):
            self.toggle_optimizer(optimizer)
            self.manual_backward(sign * self.judge(self.net(x)).tanh().mean())
            self.seen.append(nn.utils.clip_grad_norm_(self.parameters(), 0.1))
            optimizer.step()
            self.zero_grad()
            self.untoggle_optimizer(optimizer)
            for param in self.judge.parameters():
                param.data.clamp_(-0.3, 0.3)

    def configure_optimizers(self):
        return [torch.optim.AdamW(m.parameters(), 0.05, eps=0.01) for m in (self.net, self.judge)]


class OwnAverage(pl.Callback):
    def __init__(self):
        self.average = {}

    def on_train_batch_end(self, _, module, *__):
        for name, values in module.state_dict().items():
            earlier = self.average.get(name, values).to(values.device)
            self.average[name] = 0.5 * earlier + 0.5 * values

    def state_dict(self):
        return self.average

    def load_state_dict(self, state):
        self.average = dict(state)


def _trainer(stage, layout="single", **options):
    if stage:
        strategy = shardq8.ShardQ8Strategy(stage, "fp32", checkpoint_layout=layout)
    else:
        strategy = DDPStrategy(find_unused_parameters=True)
    return trainer(strategy, dist.get_world_size(), **{"limit_val_batches": 1.0} | options)


def fits(cls, stage):
    _trainer(stage).fit(module := cls(), _data(), _data())
    return module, module.seen


def validates_before_and_after_fit(stage):
    runner, module = _trainer(stage), Module()
    runner.validate(module, _data(), verbose=False)
    runner.fit(module, _data(), _data())
    runner.validate(module, _data(), verbose=False)
    return module, module.seen, module.to(ranks.device()).net(batch(0))


def evaluates_uneven_batches(stage):
    runner, module = _trainer(stage, use_distributed_sampler=True), Module()
    loaders = [DataLoader(SAMPLES[:count], 2) for count in (9, 5)]
    predictions = runner.predict(module, loaders)
    longer = DataLoader(SAMPLES[: 2 + 4 * dist.get_rank()], 2)
    _trainer(stage).fit(module, _data(), longer)
    return predictions, module.seen


def averages_stochastically(stage):
    callback = StochasticWeightAveraging(0.01, 1, device=None)
    _trainer(stage, callbacks=[callback], max_epochs=3).fit(module := Module(), _data())
    return module


def is_summarised_and_keeps_hyperparameters(stage):
    class Wrapping(Module):
        def __init__(self, backbone, ignore):
            super().__init__()
            self.save_hyperparameters(ignore=ignore, logger=False)
            self.net, self.example_input_array = backbone, SAMPLES[:2]

        def forward(self, x):
            return self.net(x)

    def fit(ignore):
        torch.manual_seed(0)
        callbacks = [ModelCheckpoint(save_top_k=0)]
        runner = _trainer(stage, enable_model_summary=True, callbacks=callbacks)
        runner.fit(module := Wrapping(Clip(), ignore), _data())
        return module

    if stage:
        with pytest.raises(ValueError, match=r"ignore=\['backbone'\]"):
            fit([])
    return fit(["backbone"])


def _compare(habit):
    torch.testing.assert_close(snapshot(habit(3)), snapshot(habit(0)), atol=2e-5, rtol=2e-5)


def _all_habits(folder):
    harness.quieten()
    rank = dist.get_rank()
    if ranks.device().type == "cpu":
        # Lightning evaluates in inference mode on every back end but the one named "gloo".
        dist.barrier()
        dist.destroy_process_group()
        dist.init_process_group("cpu:gloo", f"file://{folder}/store", rank=rank, world_size=2)
    habits = {cls.__name__: functools.partial(fits, cls) for cls in (Teaching, Gan)}
    others = validates_before_and_after_fit, evaluates_uneven_batches, averages_stochastically
    habits |= {each.__name__: each for each in (*others, is_summarised_and_keeps_hyperparameters)}
    return harness.failures((name, functools.partial(_compare, f)) for name, f in habits.items())


def test_habits_give_ddps_result(on_devices, tmp_path):
    harness.require_none(on_devices(_all_habits, 2, tmp_path, timeout=400))


AVERAGERS = {"single": WeightAveraging, "sharded": functools.partial(EMAWeightAveraging, decay=0.5)}


def _averaged(folder, stage, epochs, resumes):
    harness.quieten()
    results = {}
    for layout, averager in AVERAGERS.items():
        callbacks = [averager(), OwnAverage(), ModelCheckpoint(folder / f"{epochs}", layout)]
        runner = _trainer(stage, layout, callbacks=callbacks, max_epochs=epochs)
        path = folder / f"{epochs - 1}/{layout}.ckpt" if resumes else None
        runner.fit(module := Module(), _data(), _data(), ckpt_path=path)
        kept = callbacks[0]._average_model.module.net.first.weight
        assert dtensor.is_stage_3(kept) == (stage == 3)
        results[layout] = snapshot((module, callbacks[1].average))
    return results


@pytest.mark.parametrize("transport", ["gloo", "nccl"])
def test_averages_are_sharded_and_resume_on_other_ranks(tmp_path, transport):
    run = functools.partial(ranks.run, _averaged, transport=transport, timeout=300)
    expected = run(1, tmp_path / "ddp", 0, 2, False)[0]
    run(2, tmp_path, 3, 1, False)
    found = run(3, tmp_path, 3, 2, True)[0]
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=2e-5)
