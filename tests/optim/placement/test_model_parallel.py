"""FSDP2 under Lightning's own ModelParallelStrategy."""

import pytest
import torch
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp import fully_shard

import shardq8
from tests.integrations.lightning.common import Plain, fit
from tests.models import assert_identical
from tests.optim.placement.common import logged, whole


class Sharded(Plain):
    def __init__(self, codec="lattice"):
        super().__init__()
        self.codec = codec

    def configure_model(self):
        fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

    def adamw(self, params):
        return shardq8.convert(super().adamw(params), codec=self.codec)


def _fit(module, size, distributed=True, **options):
    strategy = ModelParallelStrategy(size, 1, save_distributed_checkpoint=distributed)
    return fit(module, strategy, size, limit_val_batches=0, **options)


def _weights(codec):
    module = Sharded(codec)
    _fit(module, 2)
    return whole(module)


def test_it_trains_as_torch_does_in_one_process(on_devices):
    alone = Plain()
    fit(alone, "auto", devices=1)
    torch.testing.assert_close(on_devices(_weights, 2, "fp32")[0], whole(alone))


def _stop_and_resume(distributed, path):
    unbroken, resumed = Sharded(), Sharded()
    _fit(unbroken, 2)
    _fit(Sharded(), 2, distributed, max_epochs=1).save_checkpoint(path)
    trainer = _fit(resumed, 2, distributed, ckpt_path=path)
    assert_identical(whole(resumed), whole(unbroken))
    assert shardq8.state_size(trainer.optimizers[0]).codes > 0
    return whole(unbroken)


def _resume(path):
    module = Sharded()
    with logged() as lines:
        _fit(module, 3, ckpt_path=path)
    return whole(module), lines


@pytest.mark.parametrize("distributed", [True, False], ids=["folder", "file"])
def test_it_resumes_exactly_and_on_other_ranks(on_devices, distributed, tmp_path):
    unbroken = on_devices(_stop_and_resume, 2, distributed, tmp_path / "a.ckpt")[0]
    weights, lines = on_devices(_resume, 3, tmp_path / "a.ckpt")[0]
    assert len(lines) == 1
    for name, start in whole(Plain()).items():
        assert (weights[name] - unbroken[name]).norm() < 0.02 * (unbroken[name] - start).norm()
