import copy
import os
import threading
from unittest import mock

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import AsyncCheckpointIO
from lightning.pytorch.strategies import DDPStrategy
from torch.distributed.optim import ZeroRedundancyOptimizer

import shardq8
from shardq8 import ShardQ8Strategy
from shardq8.callbacks import QuantizedCheckpoint
from shardq8.checkpoint.format import sharded_write
from tests import ranks
from tests.checkpoint.common import both_layouts
from tests.integrations.lightning.common import (
    Plain,
    Scheduled,
    both_stages,
    data,
    fit,
    loss_scaling,
    trainer,
)
from tests.integrations.lightning.test_features import Finetuned, Gan, Thaw
from tests.models import assert_identical

RUNS = {
    "scheduled": (Scheduled, dict),
    "bf16": (Scheduled, lambda: {"precision": "bf16-true"}),
    "scaler": (Plain, lambda: {"plugins": [loss_scaling()]}),
    "gan": (Gan, dict),
    "finetuning": (Finetuned, lambda: {"callbacks": [Thaw()]}),
}


def _resume(stage, layout, path):
    for cls, options in RUNS.values():

        def run(module, epochs, resume=None, options=options):
            strategy = ShardQ8Strategy(stage, checkpoint_layout=layout, find_unused_parameters=True)
            return fit(module, strategy, 2, resume, max_epochs=epochs, **options())

        unbroken, resumed = cls(), cls()
        run(unbroken, 4)
        run(cls(), 2).save_checkpoint(path)
        run(resumed, 4, path)
        assert_identical(resumed.state_dict(), unbroken.state_dict())


@both_stages
@both_layouts
def test_a_resumed_run_ends_on_the_bits_of_an_unbroken_one(stage, layout, tmp_path):
    transport = "strict" if (stage == 1) == (layout == "single") else "gloo"
    ranks.run(_resume, 2, stage, layout, tmp_path / "ckpt", transport=transport)


@pytest.mark.nccl
@pytest.mark.parametrize(("stage", "layout"), [(1, "sharded"), (2, "single")])
def test_a_resumed_run_on_gpus_ends_on_the_bits_of_an_unbroken_one(stage, layout, tmp_path):
    ranks.run(_resume, 2, stage, layout, tmp_path / "ckpt", transport="nccl")


def _one_more_epoch(folder, layout, epochs):
    size = dist.get_world_size()
    callback = QuantizedCheckpoint(folder, save_last=True, layout=layout)
    module = Scheduled()
    strategy = ShardQ8Strategy(1 + epochs % 2, "fp32")
    fit(module, strategy, size, "last", max_epochs=epochs, callbacks=[callback])
    return module.state_dict()


@pytest.mark.keeps_ranks
@both_layouts
def test_last_resumes_on_any_world_size_and_stage(on_devices, layout, tmp_path):
    for epochs, size in enumerate((2, 3, 1, 4), 1):
        weights = on_devices(_one_more_epoch, size, tmp_path, layout, epochs)[0]
    expected = Scheduled()
    fit(expected, "auto", 1, max_epochs=4)
    torch.testing.assert_close(weights, expected.state_dict(), rtol=0, atol=1e-5)


class Worsens(Plain):
    def validation_step(self, batch):
        self.log("loss", [3.0, 1.0, 2.0, 4.0][self.current_epoch], sync_dist=True)


def _policies(folder, layout, background):
    def run(name, **policy):
        callback = QuantizedCheckpoint(
            folder / name, "{epoch}", layout=layout, background=background, **policy
        )
        logger, told = pl.loggers.CSVLogger(folder / "logs", version=name), []
        logger.after_save_checkpoint = lambda c: told.append(os.path.exists(c.best_model_path))
        fitted = fit(
            Worsens(), ShardQ8Strategy(), max_epochs=4, callbacks=[callback], logger=logger
        )
        dist.barrier()
        assert (told and all(told)) or dist.get_rank()
        return fitted, sorted(os.listdir(folder / name))

    fitted, names = run("top", monitor="loss", save_top_k=2, save_last=True)
    assert names == ["epoch=1.ckpt", "epoch=2.ckpt", "last.ckpt"]
    assert all((folder / "top" / name).is_dir() == (layout == "sharded") for name in names)
    assert fitted.predict(dataloaders=data(), ckpt_path="best")

    assert run("link", save_last="link")[1] == ["epoch=3.ckpt", "last.ckpt"]
    assert os.readlink(folder / "link" / "last.ckpt") == "epoch=3.ckpt"
    assert (
        fit(Plain(), ShardQ8Strategy(), 2, folder / "link" / "last.ckpt", max_epochs=5).global_step
        == 20
    )

    fitted, names = run("weights", save_weights_only=True)
    loaded = Plain()
    trainer(ShardQ8Strategy()).validate(loaded, data(), folder / "weights" / names[0], False)
    assert_identical(loaded.state_dict(), fitted.lightning_module.state_dict())
    with pytest.raises(shardq8.CheckpointError, match="none of the keys.*optimizer_states"):
        shardq8.load(folder / "weights" / names[0], loaded, fitted.optimizers)


@pytest.mark.keeps_ranks
@pytest.mark.parametrize(
    ("layout", "background"), [("single", False), ("sharded", False), ("sharded", True)]
)
def test_top_k_last_links_and_weights_only(on_devices, layout, background, tmp_path):
    on_devices(_policies, 2, tmp_path, layout, background)


@pytest.mark.parametrize("callback", [ModelCheckpoint, QuantizedCheckpoint])
def test_a_link_never_dangles(callback, tmp_path):
    dangled, remove = [], ShardQ8Strategy.remove_checkpoint

    def watched(self, path):
        remove(self, path)
        dangled.append(not (tmp_path / "last.ckpt").exists())

    with mock.patch.object(ShardQ8Strategy, "remove_checkpoint", watched):
        fit(
            Plain(),
            ShardQ8Strategy(),
            1,
            callbacks=[callback(tmp_path, save_last="link")],
        )
    assert dangled == [False]


def test_the_old_checkpoint_stays_if_a_background_save_fails(tmp_path):
    write, calls = sharded_write.write, []

    def second_fails(*arguments):
        calls.append(threading.current_thread())
        if len(calls) > 1:
            raise OSError("the disk is full")
        write(*arguments)

    callback = QuantizedCheckpoint(tmp_path, "{epoch}", layout="sharded", background=True)
    with (
        mock.patch.object(sharded_write, "write", second_fails),
        pytest.raises(OSError, match="full"),
    ):
        fit(Plain(), ShardQ8Strategy(), 1, max_epochs=5, callbacks=[callback])
    assert os.listdir(tmp_path) == ["epoch=0.ckpt"]
    assert threading.main_thread() not in calls


def _save(path, build, strategy):
    module = Plain()
    module.configure_optimizers = lambda: build(module.parameters())
    fit(module, strategy(), dist.get_world_size(), max_epochs=1).save_checkpoint(path)
    return module.state_dict()


@pytest.mark.keeps_ranks
def test_load_from_checkpoint_reads_the_single_layout(on_devices, tmp_path):
    weights = on_devices(_save, 2, tmp_path / "ckpt", torch.optim.AdamW, ShardQ8Strategy)[0]
    assert_identical(Plain.load_from_checkpoint(tmp_path / "ckpt").state_dict(), weights)


_HYPER = {"lr": 3e-3, "betas": (0.8, 0.95), "weight_decay": 0.2}


def _torch(params):
    return torch.optim.AdamW(params, **_HYPER)


def _zero(params):
    return ZeroRedundancyOptimizer(params, torch.optim.AdamW, **_HYPER)


def _bitsandbytes(params):
    import bitsandbytes  # here, or every rank of every test in this file would load it

    return bitsandbytes.optim.AdamW8bit(params, **_HYPER)


def _torchao(params):
    import torchao.optim

    torch.compiler.set_stance("force_eager")
    return torchao.optim.AdamW8bit(params, **_HYPER, block_size=256)


def _continue(path, build):
    ours, theirs, start = Plain(), Plain(), Plain.load_from_checkpoint(path)
    optimizer = fit(ours, ShardQ8Strategy(), 2, path).optimizers[0]
    group = optimizer.param_groups[0]
    assert {key: group[key] for key in _HYPER} == _HYPER | {"lr": pytest.approx(3e-3)}
    assert {int(state["step"]) for state in optimizer.state.values()} == {8}
    theirs.configure_optimizers = lambda: build(theirs.parameters())
    fit(theirs, DDPStrategy())
    ours, theirs, start = (
        torch.nn.utils.parameters_to_vector(m.parameters()) for m in (ours, theirs, start)
    )
    assert (ours - theirs).norm() < 0.03 * (theirs - start).norm()


@pytest.mark.parametrize("build", [_torch, _zero, _bitsandbytes, _torchao])
def test_another_librarys_run_resumes(build, tmp_path):
    ranks.run(_save, 2, tmp_path / "ckpt", build, DDPStrategy)
    ranks.run(_continue, 2, tmp_path / "ckpt", build)


def test_the_top_k_of_a_model_checkpoint_carries_over(tmp_path):
    policy = {"dirpath": tmp_path, "filename": "{epoch}", "monitor": "loss"}
    fit(Worsens(), "auto", 1, callbacks=[ModelCheckpoint(**policy)])
    callback = QuantizedCheckpoint(**policy)
    fit(
        Worsens(),
        ShardQ8Strategy(),
        1,
        tmp_path / "epoch=1.ckpt",
        max_epochs=4,
        callbacks=[callback],
    )
    assert os.listdir(tmp_path) == ["epoch=1.ckpt"]


def _refused(path, layout):
    fit(Plain(), ShardQ8Strategy(checkpoint_layout=layout)).save_checkpoint(path)
    other_rule, other_shape, two = Plain(), Plain(), Plain()
    other_rule.configure_optimizers = lambda: torch.optim.Adam(other_rule.parameters())
    other_shape.net[4] = torch.nn.Linear(70, 1)
    two.automatic_optimization = False
    two.configure_optimizers = lambda: [two.adamw(two.net[i].parameters()) for i in (0, 2)]
    for module, cause in ((other_rule, "'adamw'"), (other_shape, "net.4.weight"), (two, "are 2")):
        before = copy.deepcopy(module.state_dict())
        with pytest.raises(shardq8.CheckpointError, match=f"(?s)ckpt.*{cause}"):
            fit(module, ShardQ8Strategy(), 2, path, max_epochs=3)
        assert_identical(module.state_dict(), before)


@pytest.mark.keeps_ranks
@both_layouts
def test_a_checkpoint_that_does_not_fit_leaves_the_model_untouched(on_devices, layout, tmp_path):
    on_devices(_refused, 2, tmp_path / "ckpt", layout)


def test_a_hook_can_start_the_optimizer_afresh(tmp_path):
    fit(Plain(), ShardQ8Strategy(), 1).save_checkpoint(tmp_path / "ckpt")
    module = Plain()
    module.on_load_checkpoint = lambda checkpoint: checkpoint.update(optimizer_states=[])
    run = fit(module, ShardQ8Strategy(), 1, tmp_path / "ckpt", max_epochs=3)
    assert {int(state["step"]) for state in run.optimizers[0].state.values()} == {4}


class Fails(Plain):
    def __init__(self, where, on):
        super().__init__()
        self.where, self.on = where, on

    def fail(self, where):
        if where == self.where and self.global_rank in self.on:
            raise ZeroDivisionError("the user's own")

    def on_train_batch_start(self, *_):
        self.fail(self.global_step)

    def on_save_checkpoint(self, checkpoint):
        self.fail("hook")


def _fail(folder, where, on, save_on_exception):
    callback = QuantizedCheckpoint(folder, "{step}", save_on_exception=save_on_exception)
    try:
        fit(Fails(where, on), ShardQ8Strategy(), callbacks=[callback])
    except Exception as error:
        return type(error), " ".join(getattr(error, "__notes__", ()))


def test_save_on_exception_saves_when_every_rank_raises(on_devices, tmp_path):
    assert on_devices(_fail, 2, tmp_path, 2, (0, 1), True) == [(ZeroDivisionError, "")] * 2
    with pytest.warns(UserWarning, match="the epoch starts over"):  # each rank had its own data
        resumed = fit(Plain(), ShardQ8Strategy(), 1, tmp_path / "step=2.ckpt")
    assert resumed.global_step == 2 + 8


@pytest.mark.parametrize("rank", [0, 1])
def test_save_on_exception_does_not_hang_or_hide_the_error_of_one_rank(rank, tmp_path):
    kind, notes = ranks.run(_fail, 2, tmp_path, 2, (rank,), True, timeout=60)[rank]
    assert kind is ZeroDivisionError
    assert "No checkpoint was saved" in notes
    assert not os.listdir(tmp_path)


def test_a_hook_that_raises_on_one_rank_raises_on_all(on_devices, tmp_path):
    results = on_devices(_fail, 2, tmp_path, "hook", (1,), False, timeout=60)
    assert results == [(ZeroDivisionError, "This happened on rank 1."), (ZeroDivisionError, "")]


def _through_a_plugin(folder):
    unbroken, resumed = Plain(), Plain()
    callback = QuantizedCheckpoint(folder, "{epoch}", save_top_k=-1)
    fit(unbroken, ShardQ8Strategy(), callbacks=[callback], plugins=[AsyncCheckpointIO()])
    dist.barrier()
    fit(resumed, ShardQ8Strategy(), 2, folder / "epoch=0.ckpt", plugins=[AsyncCheckpointIO()])
    assert_identical(resumed.state_dict(), unbroken.state_dict())
    with pytest.raises(ValueError, match="AsyncCheckpointIO.*single layout"):
        fit(Plain(), ShardQ8Strategy(checkpoint_layout="sharded"), plugins=[AsyncCheckpointIO()])


@pytest.mark.keeps_ranks
def test_a_checkpoint_io_plugin_gets_the_whole_checkpoint(on_devices, tmp_path):
    on_devices(_through_a_plugin, 2, tmp_path)
