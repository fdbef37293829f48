"""Optimizers that are wrapped, swapped, not ours, or configured from outside the module."""

import warnings

import hydra
import lightning.pytorch as pl
import numpy
import pytest
import torch
import torch.distributed as dist
from lightning.fabric import Fabric
from lightning.pytorch.strategies import DDPStrategy
from omegaconf import OmegaConf

import shardq8
import shardq8.fabric
from shardq8 import ShardQ8Strategy
from shardq8.callbacks import StateSizeMonitor
from tests import ranks
from tests.integrations.lightning.common import Plain, both_stages, data, fit
from tests.models import assert_identical, mlp
from tests.optim import common
from tests.optim.peers import timm_optimizer


class Averaging(torch.optim.Optimizer):
    """Built as the wrappers of EMA callbacks are."""

    def __init__(self, inner):
        self.inner, self.average = inner, torch.zeros(())

    def __getattr__(self, name):
        return getattr(vars(self)["inner"], name)

    def step(self, closure=None):
        loss = self.inner.step(closure)
        first = self.param_groups[0]["params"][0].data
        self.average = 0.5 * self.average + 0.5 * first
        first.lerp_(self.average, 0.1)
        return loss

    def zero_grad(self, set_to_none=True):
        self.inner.zero_grad(set_to_none)

    def state_dict(self):
        return {"inner": self.inner.state_dict(), "average": self.average}

    def load_state_dict(self, saved):
        self.inner.load_state_dict(saved["inner"])
        self.average = saved["average"].to(ranks.device())


class Wraps(pl.Callback):
    def __init__(self, wrapper):
        self.wrapper = wrapper

    def on_fit_start(self, trainer, _):
        trainer.optimizers = [self.wrapper(each) for each in trainer.optimizers]


class Restarts(pl.Callback):
    def on_train_epoch_start(self, trainer, module):
        trainer.optimizers = [module.configure_optimizers()]


class Three(Plain):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def configure_optimizers(self):
        first, second, third = self.net[::2]
        return [
            torch.optim.Muon([first.weight], lr=1e-4),
            self.adamw([first.bias, *second.parameters()]),
            torch.optim.Adafactor(third.parameters()),
        ]

    def training_step(self, batch):
        self.manual_backward(super().training_step(batch))
        for optimizer in self.optimizers():
            optimizer.step()
            optimizer.zero_grad()


def _lookahead(optimizer):
    return timm_optimizer("lookahead", "Lookahead")(optimizer, k=3)


def _follows_ddp_and_resumes(stage, path):
    jobs = [
        (Plain, Wraps, Averaging),
        (Plain, Wraps, _lookahead),
        (Plain, Restarts),
        (Three, pl.Callback),
    ]
    for number, (cls, callback, *arguments) in enumerate(jobs):

        def run(strategy, epochs, resume=None, cls=cls, callback=callback, arguments=arguments):
            module, monitor = cls(), StateSizeMonitor(verbose=False)
            with warnings.catch_warnings(record=True) as seen:
                warnings.filterwarnings("always", "shardq8")
                callbacks = [callback(*arguments), monitor]
                fitted = fit(module, strategy, 2, resume, max_epochs=epochs, callbacks=callbacks)
            said = sum("shardq8 leaves" in str(each.message) for each in seen)
            is_ours = isinstance(strategy, ShardQ8Strategy)
            assert said == (is_ours and cls is Three and dist.get_rank() == 0)
            return module.state_dict(), fitted, monitor.metrics

        expected, _, plain = run(DDPStrategy(), 2)
        actual, _, sizes = run(ShardQ8Strategy(stage, "fp32"), 2)
        torch.testing.assert_close(actual, expected, rtol=0, atol=1e-5, msg=str(number))
        assert sizes["state_size/rank_fp32_bytes"] == plain["state_size/rank_fp32_bytes"]
        assert sizes["state_size/total_bytes"] < 0.7 * plain["state_size/total_bytes"]

        def ours(layout=("single", "sharded")[(number + stage) % 2]):
            return ShardQ8Strategy(stage, checkpoint_layout=layout)

        unbroken, _, sizes = run(ours(), 2)
        assert sizes["state_size/total_codes"] > 0
        run(ours(), 1)[1].save_checkpoint(path)
        assert_identical(run(ours(), 2, path)[0], unbroken, (number,))


@both_stages
def test_wrapped_swapped_and_mixed_optimizers(on_devices, stage, tmp_path):
    on_devices(_follows_ddp_and_resumes, 2, stage, tmp_path / "ckpt")


def _under_fabric(path):
    def run(steps, resume=False):
        strategy = shardq8.fabric.ShardQ8Strategy(
            2, checkpoint_layout="sharded", skip_nonfinite=True
        )
        fabric = Fabric(accelerator=ranks.device().type, devices=2, strategy=strategy)
        fabric.launch()
        torch.manual_seed(0)
        module = mlp(64, 70, 64)
        given = (
            torch.optim.Adafactor(module[0].parameters()),
            torch.optim.AdamW(module[2].parameters()),
        )
        with warnings.catch_warnings(action="ignore"):
            model, *optimizers = fabric.setup(module, *given)
        state = {"model": model, "theirs": optimizers[0], "ours": optimizers[1]}
        if resume:
            fabric.load(path, state)
        for batch in list(data())[steps]:
            fabric.backward(model(batch).square().mean())
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        assert optimizers[1].param_groups[0]["skip_nonfinite"]
        with shardq8.moments(optimizers[1], module[2].weight) as moments:
            assert moments["step"] == steps.stop
        fabric.save(path, state)
        return module.state_dict()

    unbroken = run(slice(0, 4))
    run(slice(0, 2))
    assert_identical(run(slice(2, 4), resume=True), unbroken)


def test_under_fabric(on_devices, tmp_path):
    on_devices(_under_fabric, 2, tmp_path / "ckpt")


CONFIG = """
strategy:
  _target_: shardq8.ShardQ8Strategy
  stage: 2
  fp32_state: ["net.0.*"]
  master_weights: true
  min_8bit_size: 64
optimizer: {_target_: shardq8.Lion8bit, _partial_: true, betas: [0.8, 0.9]}
"""


class Configured(Plain):
    def __init__(self, make):
        super().__init__()
        self.make = make

    def configure_optimizers(self):
        return self.make(self.parameters())


def test_hydras_objects_give_the_result_of_plain_ones(tmp_path):
    config = hydra.utils.instantiate(OmegaConf.create(CONFIG))
    options = {"betas": (0.8, 0.9), "master_weights": True, "min_8bit_size": 64}
    clean = Configured(lambda params: shardq8.Lion8bit(params, **options))
    fit(clean, ShardQ8Strategy(2, fp32_state=["net.0.*"]), 1, precision="bf16-true")
    fitted = fit(actual := Configured(config.optimizer), config.strategy, 1, precision="bf16-true")
    assert_identical(actual.state_dict(), clean.state_dict())
    fitted.save_checkpoint(tmp_path / "ckpt")
    saved = torch.load(tmp_path / "ckpt", weights_only=True)["optimizer_states"][0]["state"]
    assert [entry["codec"] for entry in saved.values()] == 2 * ["fp32"] + 4 * ["lattice"]
    assert "weight_correction" in saved[0]


def test_numpys_numbers_give_the_result_of_plain_ones():
    def run(number, integer, flag, listed):
        module = torch.nn.ParameterList(common.parameters())
        first, *rest = module
        groups = [{"params": [first], "betas": listed([0.5, 0.75])}, {"params": rest}]
        optimizer = shardq8.AdamW8bit(
            groups, number(0.25), (number(0.5), number(0.5)), master_weights=flag(True)
        )
        options = {
            "min_8bit_size": integer(10),
            "bucket_cap_mb": number(1),
            "fp32_state": listed(["1"]),
        }
        shardq8.shard(module, optimizer, integer(1), **options)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: number(0.5))
        for step in range(2):
            common.set_grads(optimizer, step)
            optimizer.clip_grad_norm_(number(1))
            optimizer.step()
            scheduler.step()
        return common.through_a_file(common.snapshot(optimizer))

    config = run(numpy.float32, numpy.int64, numpy.bool_, OmegaConf.create)
    assert_identical(config, run(float, int, bool, list))
    assert shardq8.quantize(torch.ones(9), block_size=numpy.int64(64)).block_size == 64


def test_a_bad_option_is_refused_by_the_strategys_constructor():
    with pytest.raises(ValueError, match="master_weights must be True or False"):
        ShardQ8Strategy(master_weights="yes")


@pytest.mark.parametrize(("name", "stage"), [("shardq8", 1), ("shardq8_stage_2", 2)])
@pytest.mark.parametrize("finds", [True, False])
def test_the_names_have_ddps_endings(name, stage, finds):
    name = f"{name}_find_unused_parameters_{str(finds).lower()}"
    for owner in (
        pl.Trainer(strategy=name, accelerator="cpu", logger=False),
        Fabric(strategy=name, accelerator="cpu"),
    ):
        assert (owner.strategy.stage, owner.strategy._ddp_kwargs["find_unused_parameters"]) == (
            stage,
            finds,
        )
