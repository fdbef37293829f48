import csv

import lightning.pytorch as pl
import pytest
import pytorch_lightning
import torch
import torch.distributed as dist
from lightning.fabric import Fabric
from lightning.pytorch.callbacks import TQDMProgressBar
from lightning.pytorch.cli import LightningCLI
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

import shardq8
import shardq8.fabric
import shardq8.pytorch_lightning
from shardq8 import ShardQ8Strategy
from shardq8.callbacks import QuantizedCheckpoint, StateSizeMonitor
from tests import ranks
from tests.checkpoint.common import both_layouts
from tests.integrations.lightning.common import Plain, Steps, both_stages, data, fit, trainer
from tests.integrations.lightning.test_features import Finetuned, Thaw
from tests.models import assert_identical, mlp


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stage": 4}, "1, 2 or 3"),
        ({"stage": 2, "step_in_backward": True, "skip_nonfinite": True}, "skip_nonfinite needs"),
        ({"codec": "int4"}, "Unknown codec"),
        ({"checkpoint_layout": "zip"}, "'single' or 'sharded'"),
        ({"stge": 2}, "'stge'"),
        ({"stage": 2, "ddp_comm_hook": default_hooks.fp16_compress_hook}, "Use stage=1"),
        ({"model_averaging_period": 4}, "Use DDPStrategy"),
    ],
)
def test_what_cannot_work_is_refused_with_the_alternative(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ShardQ8Strategy(**options)


@pytest.mark.parametrize(
    ("strategy", "options", "message"),
    [
        ("auto", {}, "not quantized"),
        ("auto", {"layout": "sharded"}, "needs Trainer"),
        ("shardq8", {"background": True}, "needs layout='sharded'"),
    ],
)
def test_a_checkpoint_policy_that_cannot_hold_is_refused(strategy, options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        fit(Plain(), strategy, 1, callbacks=[QuantizedCheckpoint(tmp_path, **options)])


def _comm_hook():
    calls = []

    def hook(state, bucket):
        calls.append(1)
        return default_hooks.allreduce_hook(state, bucket)

    module = Finetuned()
    module.on_fit_start = lambda: module.trainer.strategy.model.register_comm_hook(None, hook)
    fit(module, ShardQ8Strategy(), callbacks=[Thaw()])
    assert len(calls) == 8


def test_a_comm_hook_outlives_unfreezing(on_devices):
    on_devices(_comm_hook, 2)


class Embeds(Plain):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(100, 64)

    def forward(self, batch):
        return self.net(batch + self.table.weight[0])


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ["lattice", "lattice"]),
        ({"codec": "dynamic"}, ["fp32", "dynamic"]),
        ({"codec": "dynamic", "fp32_state": None}, ["dynamic", "dynamic"]),
        ({"codec": "dynamic", "fp32_state": ["net.0"]}, ["fp32", "fp32"]),
        ({"fp32_state": [nn.Embedding]}, ["fp32", "lattice"]),
        ({"fp32_state": "torch.nn.Embedding"}, ["fp32", "lattice"]),
    ],
)
def test_embeddings_keep_fp32_state_under_the_dynamic_codec(options, expected):
    state = fit(Embeds(), ShardQ8Strategy(**options), 1).optimizers[0].state_dict()["state"]
    codecs = {entry["name"]: entry["codec"] for entry in state.values()}
    assert [codecs["table.weight"], codecs["net.0.weight"]] == expected


def _monitor(folder):
    logger = pl.loggers.CSVLogger(folder, version=0)
    callbacks = [StateSizeMonitor(), Thaw()]
    run = fit(
        Finetuned(), ShardQ8Strategy(), callbacks=callbacks, logger=logger, log_every_n_steps=3
    )
    sizes = dict.fromkeys(("codes", "scales", "fp32", "steps"), 0)
    for state in run.optimizers[0].state.values():
        for name, tensor in state.items():
            kind = {"step": "steps", "codes": "codes", "scales": "scales"}.get(name.split("_")[-1])
            sizes[kind or "fp32"] += tensor.untyped_storage().nbytes()
    return sizes | {"bytes": sum(sizes.values())}


def test_the_monitor_logs_the_real_storage_sizes(on_devices, tmp_path):
    sizes = on_devices(_monitor, 2, tmp_path)
    with (tmp_path / "lightning_logs/version_0/metrics.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["state_size/saving"]]
    assert [row["step"] for row in rows] == ["0", "2", "4", "5"]
    first, last = (
        {k[11:]: float(v) for k, v in rows[i].items() if v and "/" in k} for i in (0, -1)
    )
    largest = max(sizes, key=lambda size: size["bytes"])
    for kind in largest:
        assert last[f"rank_{kind}"] == sizes[0][kind]
        assert last[f"max_{kind}"] == largest[kind]
        assert last[f"total_{kind}"] == sizes[0][kind] + sizes[1][kind]
    fp32 = 8 * sum(param.numel() for param in Plain().parameters())
    assert last["saving"] == pytest.approx(fp32 / largest["bytes"])
    assert first["total_bytes"] < last["total_bytes"]


@pytest.mark.parametrize("bar", [True, False])
@pytest.mark.parametrize(("strategy", "saving"), [("shardq8", "3.8"), ("auto", "1.0")])
def test_the_monitor_prints_one_table(capsys, strategy, saving, bar):
    fit(Plain(), strategy, 1, callbacks=[StateSizeMonitor()], enable_progress_bar=bar)
    output = capsys.readouterr().out
    assert output.count("largest rank") == 1
    assert f"{saving} times smaller" in output


@pytest.mark.parametrize("monitor_first", [True, False])
def test_the_monitor_prints_on_resume_under_tqdm(capsys, tmp_path, monitor_first):
    fit(Plain(), "shardq8", 1, max_epochs=1).save_checkpoint(tmp_path / "a.ckpt")
    callbacks = [StateSizeMonitor(), TQDMProgressBar()][:: 1 if monitor_first else -1]
    fit(Plain(), "shardq8", 1, tmp_path / "a.ckpt", callbacks=callbacks, enable_progress_bar=True)
    assert capsys.readouterr().out.count("largest rank") == 1


@pytest.mark.parametrize(("name", "stage"), [("shardq8", 1), ("shardq8_stage_2", 2)])
def test_the_strategy_has_a_name_everywhere(name, stage):
    for holder in (trainer(name), trainer(name, package=pytorch_lightning), Fabric(strategy=name)):
        assert type(holder.strategy).__name__ == "ShardQ8Strategy"
        assert holder.strategy.stage == stage


class Configurable(Plain):
    def train_dataloader(self):
        return data(1)

    def configure_optimizers(self):
        raise AssertionError("the command line chooses the optimizer")


def test_lightning_cli(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.argv", ["train.py"])
    arguments = {
        "trainer.strategy": "shardq8.ShardQ8Strategy",
        "trainer.strategy.stage": 2,
        "trainer.strategy.fp32_state": "[net.0]",
        "trainer.strategy.find_unused_parameters": True,
        "trainer.callbacks+": "shardq8.callbacks.QuantizedCheckpoint",
        "trainer.callbacks.layout": "sharded",
        "trainer.callbacks.save_last": True,
        "trainer.max_steps": 4,
        "trainer.devices": 1,
        "trainer.default_root_dir": tmp_path,
        "optimizer": "shardq8.AdamW8bit",
        "optimizer.lr": 0.5,
        "optimizer.codec": "dynamic",
    }
    cli = LightningCLI(Configurable, args=["fit", *(f"--{k}={v}" for k, v in arguments.items())])
    assert (cli.trainer.strategy.stage, cli.trainer.strategy._config.fp32_state) == (2, ("net.0",))
    group = cli.trainer.optimizers[0].param_groups[0]
    assert (group["lr"], group["codec"]) == (0.5, "dynamic")
    assert next(tmp_path.rglob("last.ckpt")).is_dir()


class UnderTheOldName(Steps, pytorch_lightning.LightningModule):
    pass


def _old_name(stage, folder):
    ours = shardq8.pytorch_lightning
    expected, resumed, monitor = Plain(), UnderTheOldName(), ours.StateSizeMonitor()
    fit(expected, ShardQ8Strategy(stage))
    for epochs, module in ((1, UnderTheOldName()), (2, resumed)):
        callbacks = [ours.QuantizedCheckpoint(folder, save_last=True, layout="sharded"), monitor]
        options = {"package": pytorch_lightning, "max_epochs": epochs, "callbacks": callbacks}
        fit(module, ours.ShardQ8Strategy(stage), 2, "last", **options)
    assert_identical(resumed.state_dict(), expected.state_dict())
    assert monitor.metrics["state_size/saving"] > 6


@pytest.mark.keeps_ranks
@both_stages
def test_the_pytorch_lightning_import_name(on_devices, stage, tmp_path):
    on_devices(_old_name, 2, stage, tmp_path)


def _fabric_run(strategy, steps, path=None, apart=False):
    fabric = Fabric(accelerator=ranks.device().type, strategy=strategy, devices=2)
    fabric.launch()
    torch.manual_seed(0)
    module = mlp(64, 70, 3).cpu()
    optimizer = torch.optim.AdamW(module.parameters(), 0.05, eps=0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
    if apart:
        model, optimizer = fabric.setup_module(module), fabric.setup_optimizers(optimizer)
    else:
        model, optimizer = fabric.setup(module, optimizer)
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "step": 0}
    if path and path.exists():
        assert fabric.load(path, state) == {"note": "kept"}
    for step in range(state["step"], steps):
        torch.manual_seed(step * 2 + fabric.global_rank)
        for last in (False, True):
            with fabric.no_backward_sync(model, not last):
                fabric.backward(model(torch.randn(4, 64)).square().mean())
        fabric.clip_gradients(model, optimizer, max_norm=0.1)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    if path:
        fabric.save(path, state | {"step": steps, "note": "kept"})
        with pytest.raises(RuntimeError, match="one rank's state"):
            optimizer.state_dict()
    return module.state_dict()


def _fabric(stage, layout, path):
    def strategy(codec=None):
        return shardq8.fabric.ShardQ8Strategy(stage, codec, checkpoint_layout=layout)

    torch.testing.assert_close(_fabric_run(strategy("fp32"), 4), _fabric_run("ddp", 4))
    _fabric_run(strategy(), 2, path)
    dist.barrier()
    assert_identical(_fabric_run(strategy(), 4, path, apart=True), _fabric_run(strategy(), 4))


@pytest.mark.keeps_ranks
@both_stages
@both_layouts
def test_fabric(on_devices, stage, layout, tmp_path):
    on_devices(_fabric, 2, stage, layout, tmp_path / "ckpt")
