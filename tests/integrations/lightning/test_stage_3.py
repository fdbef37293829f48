"""An unmodified LightningModule at stage 3, beside DDP."""

import lightning
import pytest
import torch
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities import grad_norm
from torch import nn
from torch.distributed.tensor import DTensor

import shardq8.fabric
from shardq8 import ShardQ8Strategy, gathered
from shardq8.callbacks import QuantizedCheckpoint, StateSizeMonitor
from shardq8.cli import main
from tests import ranks
from tests.integrations.lightning.common import Plain, Scheduled, data, fit, loss_scaling, trainer
from tests.models import assert_identical
from tests.optim.placement.common import whole


class Nested(Scheduled):
    """It uses a weight before it calls itself."""

    def __init__(self):
        super().__init__()
        self.first = nn.Linear(64, 64)

    def training_step(self, batch):
        return (self(self.first(batch)) - batch).float().square().mean()

    def on_before_optimizer_step(self, optimizer):
        self.log_dict(grad_norm(self, 2))

    def on_after_backward(self):
        self.largest = self.first.weight.abs().max().item()

    def on_train_batch_end(self, *_):
        self.log("weight_norm", self.first.weight.norm())


def _follows_ddp():
    for settings in [
        lambda: {"accumulate_grad_batches": 2, "gradient_clip_val": 0.05},
        lambda: {"gradient_clip_val": 1e-3, "gradient_clip_algorithm": "value"},
        lambda: {"precision": "bf16-mixed"},
        lambda: {"plugins": loss_scaling(), "gradient_clip_val": 0.05},
    ]:
        ours, theirs = Nested(), Nested()
        usual = fit(theirs, DDPStrategy(), max_epochs=1, **settings())
        fitted = fit(ours, ShardQ8Strategy(3, codec="fp32"), max_epochs=1, **settings())
        limit = 1e-5 if fitted.precision == "32-true" else 2e-3
        torch.testing.assert_close(whole(ours), whole(theirs), rtol=0, atol=limit)
        for key in ("grad_2.0_norm_total", "grad_2.0_norm/first.weight", "weight_norm"):
            found, expected = (each.callback_metrics[key].item() for each in (fitted, usual))
            assert found == pytest.approx(expected, rel=10 * limit)
        assert ours.largest == pytest.approx(theirs.largest, abs=limit)
    assert all(isinstance(param, DTensor) for param in ours.parameters())
    (found,), (expected,) = (
        each.test(module, data(), verbose=False)
        for each, module in ((fitted, ours), (trainer(DDPStrategy()), theirs))
    )
    assert found == pytest.approx(expected, rel=1e-2)


class BuiltLate(Plain):
    def __init__(self, on_meta):
        super().__init__()
        self.net, self.on_meta = None, on_meta

    def configure_model(self):
        if self.net is None:
            torch.manual_seed(0)
            with torch.device("meta" if self.on_meta else torch.empty(0).device):
                self.net = nn.Sequential(nn.Linear(64, 70), nn.Linear(70, 70), nn.Linear(70, 64))
            assert not self.net[0].weight.is_cuda

    def on_load_checkpoint(self, checkpoint):
        assert self.net[0].weight.is_meta == self.on_meta


def _resumes(folder):
    for on_meta, layout in ((True, "sharded"), (False, "single")):
        unbroken, monitor = BuiltLate(on_meta), StateSizeMonitor(verbose=False)
        fit(unbroken, ShardQ8Strategy(3), callbacks=[monitor], precision="bf16-true")
        assert monitor.metrics["state_size/saving"] > 6
        saver = QuantizedCheckpoint(folder, layout, layout=layout, background=on_meta)
        options = {"precision": "bf16-true", "max_epochs": 1, "callbacks": [saver]}
        fit(BuiltLate(on_meta), ShardQ8Strategy(3), **options)
        path, resumed = folder / f"{layout}.ckpt", BuiltLate(on_meta)
        fitted = fit(resumed, ShardQ8Strategy(3), ckpt_path=path, precision="bf16-true")
        assert_identical(whole(resumed), whole(unbroken))
    fitted.save_checkpoint(folder / "last.ckpt")
    return whole(unbroken)


def _under_fabric(path):
    def trained(stage, steps, **options):
        strategy = shardq8.fabric.ShardQ8Strategy(stage, "fp32", checkpoint_layout="sharded")
        fabric = lightning.Fabric(accelerator=ranks.device().type, strategy=strategy, devices=2)
        fabric.launch()
        with fabric.init_module(**options):
            module = nn.Sequential(nn.Linear(64, 70), nn.Linear(70, 64))
        model, optimizer = fabric.setup(module, torch.optim.AdamW(module.parameters(), eps=0.01))
        state = {"model": model, "optimizer": optimizer}
        if steps[0]:
            fabric.load(path, state)
        for step in steps:
            batch = list(data())[step].to(fabric.device)
            fabric.backward(model(batch).square().mean())
            fabric.clip_gradients(model, optimizer, max_norm=0.1)
            optimizer.step()
            optimizer.zero_grad()
            if step == 1:
                fabric.save(path, state)
        return whole(module)

    expected = trained(1, [0, 1, 2])
    torch.testing.assert_close(trained(3, [2], empty_init=True), expected)


def _refusals(path):
    with pytest.raises(ValueError, match="meta device.*stage=3"):
        fit(BuiltLate(on_meta=True), ShardQ8Strategy(2))
    (module := BuiltLate(on_meta=True)).configure_model()
    with pytest.raises(shardq8.CheckpointError, match="meta device.*on the CPU"):
        shardq8.load(path, module)
    shardq8.load(path, module.to_empty(device="cpu"))
    return module.state_dict()


def _all(folder):
    _follows_ddp()
    _under_fabric(folder / "fabric")
    weights = _resumes(folder)
    loaded = _refusals(folder / "last.ckpt")
    assert_identical({name: values.bfloat16() for name, values in loaded.items()}, weights)
    return weights


def test_it_follows_ddp_resumes_and_writes_ordinary_checkpoints(on_devices, tmp_path, capsys):
    weights = on_devices(_all, 2, tmp_path)[0]
    assert_identical(dict(torch.load(tmp_path / "last.ckpt", "cpu")["state_dict"]), weights)
    sharded, converted = str(tmp_path / "sharded.ckpt"), str(tmp_path / "torch.ckpt")
    assert main(["inspect", sharded]) == main(["convert", sharded, converted, "--to=torch"]) == 0
    assert "cuts" not in capsys.readouterr().out
    moments = torch.load(converted)["optimizer_states"][0]["state"][0]
    assert moments["exp_avg_sq"].shape == (70, 64)
    assert moments["exp_avg_sq"].min() > 0


class _NotesCasts(Plain):
    def __init__(self):
        super().__init__()
        self.net[0].bfloat16()  # as a pretrained body under a new head
        self.were_rows = []

    def to(self, *args, **kwargs):
        self.were_rows.append(all(isinstance(param, DTensor) for param in self.parameters()))
        return super().to(*args, **kwargs)


def _cast_once_sharded():
    ours, theirs = _NotesCasts(), _NotesCasts()
    fit(ours, ShardQ8Strategy(3, "fp32"), precision="bf16-true", max_epochs=1)
    assert set(ours.were_rows) == {True}
    assert {param.dtype for param in ours.parameters()} == {ours.dtype} == {torch.bfloat16}
    fit(theirs, ShardQ8Strategy(2, "fp32"), precision="bf16-true", max_epochs=1)
    with gathered(ours):
        torch.testing.assert_close(
            ours.state_dict(), theirs.state_dict(), rtol=0.02, atol=2e-3, check_device=False
        )


def test_a_true_precision_casts_the_rows_and_never_the_whole_weights(on_devices):
    on_devices(_cast_once_sharded, 2)
