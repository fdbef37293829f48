"""A call that needs every rank raises where one rank makes it alone, and training goes on."""

from unittest import mock

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from lightning.fabric import Fabric

import shardq8
import shardq8.fabric
from shardq8.comm import lookout, meeting
from tests import ranks
from tests.integrations.lightning.common import Plain, fit
from tests.models import assert_identical, mlp


def _quickly(function, *args):
    with (
        mock.patch.object(lookout, "_LEAST_PAUSE_SECONDS", 0.01),
        mock.patch.object(meeting, "_MOMENT_SECONDS", 0.02),
    ):
        return function(*args)


def _alone(name, call, *args, rank=0):
    if dist.get_rank() == rank:
        with pytest.raises(shardq8.LoneCallError, match=f"{name}.* must be called on every rank"):
            call(*args)


def _job(stage, **options):
    torch.manual_seed(0)
    module = mlp(64, 70, 3)
    return shardq8.shard(module, torch.optim.AdamW(module.parameters()), stage, **options)


def _backward(model, step):
    generator = torch.Generator().manual_seed(10 * step + dist.get_rank())
    model(torch.randn(4, 64, generator=generator).to(ranks.device())).square().mean().backward()


def _step(model, optimizer, step):
    _backward(model, step)
    torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    optimizer.clip_grad_norm_(0.05)
    optimizer.step()
    optimizer.zero_grad()


def _settle(model, optimizer):
    """At stage 3 the ranks meet until they have learned the order of a step's events."""
    for step in range(2):
        _step(model, optimizer, step)


def _open_moments(optimizer, param):
    with shardq8.moments(optimizer, param):
        pass


def _calls(folder, stage, options):
    path, results = folder / "ckpt", []
    for makes_mistakes in (False, True):
        model, optimizer = _job(stage, **options)
        first, second = optimizer.param_groups[0]["params"][:2]
        mistakes = [
            ("shardq8.save", shardq8.save, path, model, optimizer),
            ("shardq8.load", shardq8.load, path, model, optimizer),
            ("shardq8.moments", _open_moments, optimizer, first),
        ]
        _settle(model, optimizer)
        for step, mistake in enumerate(mistakes):
            if makes_mistakes:
                _alone(*mistake, rank=step % 2)
            _step(model, optimizer, step)
        shardq8.save(path, model, optimizer)
        results.append(torch.load(path))
    assert_identical(*results)
    with pytest.raises(ValueError, match="same parameters, in the same order"):
        _open_moments(optimizer, second if dist.get_rank() % 2 else first)


def _at_each_stage(folder):
    for stage in (1, 2, 3):
        _calls(folder, stage, {})
    _alone("shardq8.shard", _job, 2)
    _sum()


def _sum():
    dist.all_reduce(torch.ones(1, device=ranks.device()))


def _norms():
    whole, _ = _job(1)
    model, optimizer = _job(2)
    for each in (whole, model):
        _backward(each, 0)
    expected = torch.nn.utils.get_total_norm([param.grad for param in whole.parameters()])
    if dist.get_rank() == 0:  # the backward pass has left it on every rank
        torch.testing.assert_close(optimizer.grad_norm(), expected)
    _alone("grad_norm", optimizer.grad_norm, torch.inf)
    _sum()
    _alone("full_tensor", next(model.parameters()).grad.full_tensor)
    _sum()


def _ordinary_steps():
    for stage in (1, 2, 3):
        model, optimizer = _job(stage)
        _settle(model, optimizer)
        with mock.patch.object(meeting.Venue, "meet") as meet:
            _settle(model, optimizer)
        meet.assert_not_called()


def _before_anything_is_sharded(folder):
    module = mlp(64, 70, 3).to(ranks.device())
    model = torch.nn.parallel.DistributedDataParallel(module)
    optimizer = shardq8.AdamW8bit(model.parameters())
    _alone("shardq8.save", shardq8.save, folder / "no", model, optimizer)
    _sum()


def _in_a_plain_loop(folder):
    _before_anything_is_sharded(folder)
    _at_each_stage(folder)
    _norms()
    _ordinary_steps()


def test_in_a_plain_loop(on_devices, tmp_path):
    on_devices(_quickly, 2, _in_a_plain_loop, tmp_path)


def test_with_shard_size(tmp_path):
    ranks.run(_quickly, 4, _calls, tmp_path, 2, {"shard_size": 2})


class _SavesAlone(pl.Callback):
    def __init__(self, path):
        self.path = path

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == 1:
            _alone("trainer.save_checkpoint", trainer.save_checkpoint, self.path)


def _under_lightning(folder):
    kind = ranks.device().type
    fit(Plain(), shardq8.ShardQ8Strategy(2), callbacks=[_SavesAlone(folder / "no")], max_steps=2)
    fabric = Fabric(accelerator=kind, strategy=shardq8.fabric.ShardQ8Strategy(2), devices=2)
    fabric.launch()
    module = mlp(64, 70, 3)
    model, optimizer = fabric.setup(module, torch.optim.AdamW(module.parameters()))
    state = {"model": model, "optimizer": optimizer}
    for name in ("save", "load"):
        _alone(f"fabric.{name}", getattr(fabric, name), folder / "no", state)
        fabric.barrier()
    assert not (folder / "no").exists()
    fabric.save(folder / "ckpt", state)
    fabric.load(folder / "ckpt", state)


def test_under_lightning(on_devices, tmp_path):
    on_devices(_quickly, 2, _under_lightning, tmp_path)
