"""Each feature, at each stage: fp32 state matches DDP, and 8-bit replicas stay identical."""

import warnings
from dataclasses import dataclass, field

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
import torch.distributed.nn
from lightning.pytorch import callbacks
from lightning.pytorch.plugins import LayerSync
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.tuner import Tuner
from lightning.pytorch.utilities import grad_norm
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardq8
from shardq8 import ShardQ8Strategy
from tests import ranks
from tests.integrations.lightning.common import (
    Plain,
    Scheduled,
    both_stages,
    data,
    fit,
    loss_scaling,
    trainer,
)
from tests.models import mlp

pytestmark = pytest.mark.keeps_ranks


class Observed(Plain):
    """What it notes in `seen` is compared too."""

    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.zeros(()))


class LogsNorm(Observed):
    def on_before_optimizer_step(self, optimizer):
        self.seen = self.seen + grad_norm(self, 2)["grad_2.0_norm_total"]


class HoldsShards(LogsNorm):
    def on_after_backward(self):
        if getattr(self.trainer.strategy, "stage", 1) == 2:
            assert all(param.grad.shard.unreduced is None for param in self.parameters())


class LogsRates(Scheduled):
    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.zeros(()))

    def on_train_batch_end(self, *_):
        name = type(self.trainer.optimizers[0]).__name__
        self.seen = self.seen + self.trainer.callback_metrics[f"lr-{name}/pg2"]


class Plateau(Plain):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", patience=0)
        return {"optimizer": optimizer, "lr_scheduler": scheduler, "monitor": "loss"}


class OneCycle(Plain):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=8)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class Overflows(Observed):
    def configure_optimizers(self):
        fused = isinstance(self.trainer.strategy, ShardQ8Strategy)  # DDP could not clip with it
        return torch.optim.AdamW(self.parameters(), lr=0.05, eps=0.01, fused=fused)

    def training_step(self, batch):
        if self.global_step == 2 and self.global_rank == 1:
            spike = torch.zeros_like(self.net[0].weight)
            spike[0, 0] = torch.inf  # in the part that rank 0 or 1 owns, never both
            self.hook = self.net[0].weight.register_hook(spike.add)
        elif hasattr(self, "hook"):
            self.hook.remove()
        return super().training_step(batch)

    def on_train_end(self):
        assert self.trainer.precision_plugin.scaler.get_scale() == 2**15


class Gan(Plain):
    def __init__(self, toggle=True):
        super().__init__()
        self.critic, self.toggle = mlp(64, 70, 1).cpu(), toggle
        self.automatic_optimization = False

    def training_step(self, batch):
        losses = (
            lambda: -self.critic(self(batch)).mean(),
            lambda: (self.critic(self(batch).detach()) - self.critic(batch)).mean(),
        )
        for optimizer, loss in zip(self.optimizers(), losses, strict=True):
            if self.toggle:
                self.toggle_optimizer(optimizer)
            optimizer.zero_grad()
            self.manual_backward(loss())
            self.clip_gradients(optimizer, 0.1, "norm")
            optimizer.step()
            if self.toggle:
                self.untoggle_optimizer(optimizer)

    def configure_optimizers(self):
        return self.adamw(self.net.parameters()), torch.optim.Adam(
            self.critic.parameters(), eps=0.01
        )


class Unused(Plain):
    def __init__(self):
        super().__init__()
        self.never, self.sometimes = nn.Linear(64, 64), nn.Linear(64, 64)

    def forward(self, batch):
        if self.global_step % 3 == self.global_rank:
            batch = self.sometimes(batch)
        return self.net(batch)


class Unfreezes(Plain):
    def __init__(self):
        super().__init__()
        self.net[0].requires_grad_(False)

    def on_train_epoch_start(self):
        self.net[0].requires_grad_(self.current_epoch == 1)
        self.net[2].requires_grad_(self.current_epoch == 0)


class Finetuned(Plain):
    def configure_optimizers(self):
        return self.adamw(param for param in self.parameters() if param.requires_grad)


class Thaw(callbacks.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.net[0])

    def finetune_function(self, module, epoch, optimizer):
        module.net[0].requires_grad_(epoch >= 1)  # Lightning does not restore this on resume
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.net[0], optimizer)


class MixedDtypes(Plain):
    def __init__(self):
        super().__init__()
        self.low = nn.Linear(64, 64, dtype=torch.bfloat16)

    def forward(self, batch):
        return self.net(self.low(batch.bfloat16()).float())


class Normalised(Plain):
    def __init__(self):
        super().__init__()
        self.net.insert(1, nn.BatchNorm1d(70))


class _Centre(nn.Module):
    """Like SyncBatchNorm, which needs GPUs, it runs collectives in forward and in backward."""

    def forward(self, x):
        return x - torch.distributed.nn.all_reduce(x.mean(0)) / dist.get_world_size()


class Synchronise(LayerSync):
    def apply(self, model):
        model.net.insert(3, _Centre())
        return model

    def revert(self, model):
        del model.net[3]
        return model


class Recomputed(Plain):
    def __init__(self, reentrant):
        super().__init__()
        self.reentrant = reentrant

    def forward(self, batch):
        return checkpoint(self.net[1:], self.net[0](batch), use_reentrant=self.reentrant)


class Recompiles(Plain):
    """New shapes make the compiler look at parameters that have gradients."""

    def __init__(self):
        super().__init__()
        self.net.compile(backend="aot_eager")

    def training_step(self, batch):
        return super().training_step(batch[: 3 + self.global_step % 2])


class NoOptimizer(Observed):
    def configure_optimizers(self):
        return None


@dataclass
class Feature:
    module: object = Plain
    trainer: object = dict
    strategy: dict = field(default_factory=dict)
    tolerance: float = 2e-6
    against_one_process: bool = False
    """Where plain DDP lets its replicas drift apart."""


def _with(**options):
    return lambda: options


_UNUSED = {"find_unused_parameters": True}
FEATURES = {
    "groups, tied weights, SequentialLR": Feature(Scheduled),
    "clip by norm": Feature(LogsNorm, _with(gradient_clip_val=0.05)),
    "clip by value": Feature(
        LogsNorm, _with(gradient_clip_val=1e-3, gradient_clip_algorithm="value")
    ),
    "accumulation": Feature(HoldsShards, _with(accumulate_grad_batches=3, gradient_clip_val=0.05)),
    # In 16 bits a last-bit difference in a weight can flip a rounding downstream.
    "bf16-mixed": Feature(trainer=_with(precision="bf16-mixed"), tolerance=5e-4),
    "bf16-true": Feature(trainer=_with(precision="bf16-true"), tolerance=6e-3),
    "16-mixed": Feature(
        Overflows,
        lambda: {"plugins": [loss_scaling()], "gradient_clip_val": 0.05},
        tolerance=1e-4,
    ),
    "gan": Feature(Gan, strategy=_UNUSED),
    "gan without toggling": Feature(lambda: Gan(toggle=False), strategy=_UNUSED),
    "unused parameters": Feature(Unused, strategy=_UNUSED),
    "frozen and unfrozen later": Feature(Unfreezes, against_one_process=True),
    "BaseFinetuning": Feature(Finetuned, lambda: {"callbacks": [Thaw()]}, against_one_process=True),
    "mixed dtypes": Feature(MixedDtypes, tolerance=6e-3),
    "buffers": Feature(Normalised, tolerance=1e-5),
    "layer sync": Feature(trainer=lambda: {"plugins": [Synchronise()]}),
    "reentrant checkpointing": Feature(lambda: Recomputed(True)),
    "non-reentrant checkpointing": Feature(lambda: Recomputed(False)),
    "compile": Feature(
        lambda: torch.compile(Plain(), backend="aot_eager"),
        strategy={"bucket_cap_mb": 1},  # the least that the compiler takes from DDP
    ),
    "compile a part": Feature(Recompiles, _with(accumulate_grad_batches=2), {"bucket_cap_mb": 1}),
    "ReduceLROnPlateau": Feature(Plateau, _with(max_epochs=3)),
    "OneCycleLR": Feature(OneCycle),
    "LearningRateMonitor": Feature(
        LogsRates,
        lambda: {
            "callbacks": [callbacks.LearningRateMonitor()],
            "logger": pl.loggers.logger.DummyLogger(),
            "log_every_n_steps": 1,
        },
    ),
    "WeightAveraging": Feature(trainer=lambda: {"callbacks": [callbacks.WeightAveraging()]}),
    "SWA": Feature(
        trainer=lambda: {
            "callbacks": [callbacks.StochasticWeightAveraging(0.01, 2)],
            "max_epochs": 4,
        }
    ),
    "no optimizer": Feature(NoOptimizer),
}


def _compare(name):
    warnings.filterwarnings("error", ".*lr_scheduler.step")
    feature = FEATURES[name]

    def weights(strategy, devices=2):
        module = feature.module()
        fit(module, strategy, devices, **feature.trainer())
        return module

    options = {"bucket_cap_mb": 0.02} | feature.strategy
    expected = (
        weights("auto", 1) if feature.against_one_process else weights(DDPStrategy(**options))
    )
    for stage in (1, 2):
        exact = weights(ShardQ8Strategy(stage, "fp32", **options))
        torch.testing.assert_close(
            exact.state_dict(),
            expected.state_dict(),
            rtol=0,
            atol=feature.tolerance,
            msg=lambda text, stage=stage: f"At stage {stage}: {text}",
        )
        ranks.assert_same_on_all_ranks(weights(ShardQ8Strategy(stage, **options)).parameters())
    moved = (expected.net[0].weight - feature.module().net[0].weight).abs().max()
    assert moved > 4 * feature.tolerance or name == "no optimizer"


@pytest.mark.parametrize("name", FEATURES)
def test_feature(run_ranks, name):
    run_ranks(_compare, 2, name, transport="strict")


def _compare_all():
    for name in FEATURES:
        try:
            _compare(name)
        except Exception as error:
            error.add_note(f"The feature is {name!r}.")
            raise


@pytest.mark.nccl
def test_every_feature_on_gpus():
    ranks.run(_compare_all, 2, transport="nccl", timeout=500)


class Tunable(Plain):
    lr = 1e-3

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), self.lr, eps=0.01)


def _lr_find(stage, folder):
    results = []
    for strategy in (ShardQ8Strategy(stage, "fp32"), DDPStrategy()):
        module, tuned = Tunable(), trainer(strategy, default_root_dir=folder)
        finder = Tuner(tuned).lr_find(module, data(), num_training=16, max_lr=0.1)
        assert not any(tuned.optimizers[0].state.values())
        tuned.fit(module, data())
        results.append((finder.results["loss"], module.lr, module.state_dict()))
    torch.testing.assert_close(*results, rtol=0, atol=1e-5)


@both_stages
def test_lr_find(on_devices, stage, tmp_path):
    on_devices(_lr_find, 2, stage, tmp_path)


class KeepsItsOptimizer(Plain):
    def configure_optimizers(self):
        self.kept = getattr(self, "kept", None) or super().configure_optimizers()
        return self.kept


def _every_entry_point(stage, cls):
    results = []
    for strategy in (ShardQ8Strategy(stage, "fp32"), DDPStrategy()):
        module, run = cls(), trainer(strategy, max_epochs=1)
        scores = [run.validate(module, data(), verbose=False)]
        run.fit(module, data())
        scores.append(run.test(module, data(), verbose=False))
        run.fit_loop.max_epochs = 2
        run.fit(module, data())
        assert run.global_step == 8
        results.append((scores, run.predict(module, data()), module.state_dict()))
    torch.testing.assert_close(*results, rtol=0, atol=1e-5)
    module(torch.ones(64)).sum().backward()
    assert type(module.net[0].weight.grad) is torch.Tensor


@both_stages
@pytest.mark.parametrize("cls", [Plain, KeepsItsOptimizer])
def test_validate_test_predict_and_fit_twice(on_devices, stage, cls):
    on_devices(_every_entry_point, 2, stage, cls)


class SkipsSteps(Plain):
    def training_step(self, batch, index):
        return None if index == 1 else super().training_step(batch)


@both_stages
def test_one_device_needs_no_process_group(stage):
    ours, theirs = SkipsSteps(), SkipsSteps()
    options = {"use_distributed_sampler": True, "accumulate_grad_batches": 2}
    run = fit(ours, ShardQ8Strategy(stage, "fp32"), 1, **options)
    fit(theirs, "auto", 1, **options)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=2e-6)
    assert isinstance(run.optimizers[0], shardq8.AdamW8bit)
    assert run.predict(ours, data())
    assert not dist.is_initialized()


@pytest.mark.nccl
@both_stages
def test_sync_batchnorm(stage):
    ranks.run(_sync_batchnorm, 2, stage, transport="nccl")


def _sync_batchnorm(stage):
    modules = Normalised(), Normalised()
    for module, strategy in zip(modules, (ShardQ8Strategy(stage, "fp32"), "ddp"), strict=True):
        fit(module, strategy, sync_batchnorm=True)
    torch.testing.assert_close(*(module.state_dict() for module in modules), rtol=0, atol=1e-4)
