"""The options that save memory and traffic, under the Trainer and under Fabric."""

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities import grad_norm

import shardq8.fabric
from shardq8 import ShardQ8Strategy
from tests import ranks
from tests.integrations.lightning.common import Plain, Scheduled, data, fit, loss_scaling
from tests.models import assert_identical
from tests.optim.state.test_offload import assert_on_the_host

EARLY = {"step_in_backward": True}
BY_VALUE = {"gradient_clip_val": 2e-3, "gradient_clip_algorithm": "value"}


class Watched(Scheduled):
    def __init__(self):
        super().__init__()
        self.norms, self.stepped_early = [], []

    def on_before_backward(self, loss):
        self.before = self.net[0].weight.detach().clone()

    def on_after_backward(self):
        self.stepped_early.append(not self.before.equal(self.net[0].weight))

    def on_before_optimizer_step(self, optimizer):
        self.norms.append(float(grad_norm(self, 2)["grad_2.0_norm_total"]))

    def on_train_batch_start(self, *_):
        optimizer = self.trainer.optimizers[0]
        if optimizer.state and optimizer.defaults["offload"] and self.device.type == "cuda":
            assert_on_the_host(optimizer)


class ClipsLater(Plain):
    def configure_gradient_clipping(self, optimizer, **settings):
        if self.current_epoch:
            self.clip_gradients(optimizer, **settings)


def _fitted(options, **settings):
    module = Watched()
    strategy = ShardQ8Strategy(2, bucket_cap_mb=0.02, **options)
    fit(module, strategy, **{"accumulate_grad_batches": 3, **BY_VALUE, **settings})
    return module


def _trainer(folder):
    plain, early = _fitted({}), _fitted({**EARLY, "offload": True})
    assert_identical(early.state_dict(), plain.state_dict())
    assert early.stepped_early == [False, False, True, True] * 2
    assert early.norms == pytest.approx(plain.norms)

    everything = {**EARLY, "offload": True, "compress": True}
    unbroken = _fitted(everything)
    _fitted(everything, max_epochs=1, callbacks=[ModelCheckpoint(folder, "first")])
    resumed = _fitted(everything, ckpt_path=folder / "first.ckpt")
    assert_identical(resumed.state_dict(), unbroken.state_dict())
    assert not torch.equal(unbroken.net[0].weight, plain.net[0].weight)
    torch.testing.assert_close(unbroken.state_dict(), plain.state_dict(), rtol=0, atol=2e-3)

    with pytest.raises(ValueError, match="by the global norm.*gradient_clip_algorithm='value'"):
        fit(Plain(), ShardQ8Strategy(2, **EARLY), gradient_clip_val=1.0)
    with pytest.raises(ValueError, match="Loss scaling.*bfloat16"):
        fit(Plain(), ShardQ8Strategy(2, **EARLY), plugins=loss_scaling())
    with pytest.raises(ValueError, match="before configure_gradient_clipping"):
        fit(ClipsLater(), ShardQ8Strategy(2, **EARLY), **BY_VALUE)
    with pytest.raises(ValueError, match="differ. Pass one"):
        _fitted({**EARLY, "clip_value": 1.0})


def _fabric(plugins=None, **options):
    strategy = shardq8.fabric.ShardQ8Strategy(2, bucket_cap_mb=0.02, **options)
    fabric = lightning.Fabric(
        accelerator=ranks.device().type, strategy=strategy, devices=2, plugins=plugins
    )
    fabric.launch()
    module = Plain().net
    model, optimizer = fabric.setup(module, torch.optim.AdamW(module.parameters()))
    for index, batch in enumerate(data()):
        with fabric.no_backward_sync(model, enabled=index % 2 == 0):
            fabric.backward(model(batch).square().mean())
        if index % 2:
            fabric.clip_gradients(model, optimizer, clip_val=1e-3)
            optimizer.step()
            optimizer.zero_grad()
    return module.state_dict()


def _both(folder):
    _trainer(folder)
    shared = {"compress": True, "shard_size": 1}
    assert_identical(_fabric(**EARLY, clip_value=1e-3, offload=True, **shared), _fabric(**shared))
    scaling = lightning.fabric.plugins.MixedPrecision("16-mixed", ranks.device().type)
    with pytest.raises(ValueError, match="Loss scaling"):
        _fabric(scaling, **EARLY)


def test_the_module_stays_as_it_is(on_devices, tmp_path):
    on_devices(_both, 2, tmp_path)
