"""What the Trainer resumes from, where that is not a plain local path."""

import argparse
import os
import pathlib

import pytest
import pytorch_lightning
import torch.distributed as dist
from lightning.fabric import Fabric
from lightning.pytorch.callbacks import ModelCheckpoint

import shardq8
import shardq8.fabric
import shardq8.pytorch_lightning
from shardq8 import ShardQ8Strategy
from shardq8.callbacks import QuantizedCheckpoint
from tests import ranks
from tests.checkpoint import s3
from tests.checkpoint.common import both_layouts
from tests.integrations.lightning.common import Plain, Steps, fit
from tests.models import assert_identical


class Counts(Plain):
    steps = 0

    def on_train_batch_start(self, *_):
        self.steps += 1


def _fit(folder, layout, epochs, devices=1, callback=QuantizedCheckpoint, **options):
    module = Counts()
    options |= {"max_epochs": epochs, "callbacks": [callback(folder, save_last=True)]}
    fit(module, ShardQ8Strategy(checkpoint_layout=layout), devices, "last", **options)
    return module


@both_layouts
@pytest.mark.filterwarnings("ignore:.*no last checkpoint", "ignore:.*is not empty")
@pytest.mark.parametrize("callback", [ModelCheckpoint, QuantizedCheckpoint])
def test_last_resumes_from_s3(layout, callback, s3_folder, tmp_path):
    # The folder is the callback's own, or Lightning derives it from the Trainer's.
    folder, root = (s3_folder, None) if layout == "sharded" else (None, s3_folder)
    assert _fit(folder, layout, 1, 1, callback, default_root_dir=root).steps == 4
    s3.connect().pipe_file(f"{s3_folder}/last-v1.ckpt/rest-0a1b2c3d.pt", b"of a killed save")
    resumed = _fit(folder, layout, 2, 1, callback, default_root_dir=root)
    assert resumed.steps == 4
    assert resumed.trainer.ckpt_path.endswith("/last.ckpt")
    assert_identical(resumed.state_dict(), _fit(tmp_path, layout, 2).state_dict())


@pytest.mark.filterwarnings("ignore:.*is not empty")
def test_last_resumes_from_a_url_under_lightnings_other_name(tmp_path):
    class Module(Steps, pytorch_lightning.LightningModule):
        pass

    def steps(epochs):
        saver = pytorch_lightning.callbacks.ModelCheckpoint(f"memory:/{tmp_path}", save_last=True)
        options = {"package": pytorch_lightning, "max_epochs": epochs, "callbacks": [saver]}
        return fit(Module(), shardq8.pytorch_lightning.ShardQ8Strategy(), 1, "last", **options)

    assert steps(1).ckpt_path is None
    assert steps(2).ckpt_path == f"memory:/{tmp_path}/last.ckpt"


def test_a_requeued_job_passes_over_a_save_to_s3_that_was_killed(s3_folder):
    def run(epochs, path):
        module, strategy = Counts(), ShardQ8Strategy(checkpoint_layout="sharded")
        fit(module, strategy, 1, path, max_epochs=epochs, default_root_dir=s3_folder)
        return module

    run(1, None).trainer.save_checkpoint(f"{s3_folder}/hpc_ckpt_1.ckpt")
    for number in (2, 4):
        s3.connect().pipe_file(f"{s3_folder}/hpc_ckpt_{number}.ckpt/rest-0a1b2c3d.pt", b"killed")
    with pytest.warns(UserWarning, match="Passing over .*hpc_ckpt_[24].ckpt"):
        resumed = run(2, "hpc")
    assert resumed.steps == 4
    assert_identical(resumed.state_dict(), run(2, None).state_dict())


def test_a_mistyped_bucket_stops_the_run_before_it_trains(s3_requests):
    module = Counts()
    with pytest.raises(FileNotFoundError, match="bucket 'rnus'"):
        fit(module, ShardQ8Strategy(), 1, callbacks=[QuantizedCheckpoint("s3://rnus/a")])
    assert module.steps == 0


def _own_disks(root):
    rank = dist.get_rank()
    unbroken = _fit(root / "unbroken", "single", 2, 2)
    for layout, seeing in (("single", 0), ("sharded", 0), ("single", 1)):
        folder = root / f"{layout}{seeing}"
        _fit(folder / str(seeing), layout, 1, 2)
        os.makedirs(folder / str(rank), exist_ok=True)
        os.chdir(folder / str(rank))  # each rank finds another folder under the same name
        callback, resumed = QuantizedCheckpoint(save_top_k=0), Counts()
        callback.dirpath = "/proc/self/cwd"
        if seeing:
            with pytest.raises(FileNotFoundError, match="Rank 1 found.*rank 0 found none"):
                fit(resumed, ShardQ8Strategy(), 2, "last", callbacks=[callback])
        else:
            fit(resumed, ShardQ8Strategy(), 2, "last", callbacks=[callback])
            assert resumed.steps == 4
            assert_identical(resumed.state_dict(), unbroken.state_dict())


@pytest.mark.skipif(not os.path.exists("/proc/self/cwd"), reason="needs /proc")
@pytest.mark.nccl
def test_last_resumes_where_only_rank_zero_sees_it(tmp_path):
    ranks.run(_own_disks, 2, tmp_path, transport="nccl")


class Configured(Counts):
    def __init__(self, config, seed=0):
        super().__init__()
        self.save_hyperparameters()


@both_layouts
@pytest.mark.filterwarnings("ignore:Environment variable TORCH_FORCE")
def test_torchs_variable_allows_objects_as_under_ddp(layout, tmp_path, monkeypatch):
    config, path = argparse.Namespace(lr=0.1), tmp_path / "ckpt"
    strategy = ShardQ8Strategy(checkpoint_layout=layout)
    fit(Configured(config), strategy, 1, max_epochs=1).save_checkpoint(path)
    fabric = Fabric(accelerator="cpu", strategy=shardq8.fabric.ShardQ8Strategy(), devices=1)
    fabric.launch()
    with pytest.raises(shardq8.CheckpointError, match="argparse.Namespace"):
        fit(Configured(config), ShardQ8Strategy(), 1, path)

    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    fit(resumed := Configured(config), ShardQ8Strategy(), 1, path)
    assert resumed.steps == 4
    assert fabric.load(path)["hyper_parameters"]["config"] == config
    with pytest.raises(shardq8.CheckpointError, match="argparse.Namespace"):
        fabric.load(path, weights_only=True)


def test_a_url_that_has_lost_a_slash_is_not_taken_for_a_local_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="lost a slash.*'s3://...'"):
        shardq8.save(pathlib.Path("s3://runs/last.ckpt"), Plain())
    assert not os.listdir()
