"""A load that is refused changes nothing, whichever of its parts does not fit."""

import copy
import traceback
from unittest import mock

import pytest
import torch
from lightning.fabric import Fabric
from torch import nn

import shardq8
import shardq8.fabric
from shardq8.checkpoint import restoring
from tests import ranks
from tests.checkpoint.common import assert_refused, sharded_run, snapshot
from tests.models import assert_identical, mlp

ODD = {
    "sparse": lambda weight: weight.to_sparse(),
    "sparse rows": lambda weight: weight.to_sparse_csr(),
    "meta": lambda weight: weight.to("meta"),
    "quantized": lambda weight: torch.quantize_per_tensor(weight, 0.1, 0, torch.qint8),
    "bits": lambda weight: weight.to(torch.uint8).view(torch.bits8),
    "a list": lambda weight: weight.tolist(),
}


def _stepped(model):
    optimizer = shardq8.AdamW8bit(model.parameters())
    sum(param.sum() for param in model.parameters()).backward()
    optimizer.step()
    return model, optimizer


def _saved_with(path, change, make=lambda: mlp(4, 4, 4)):
    shardq8.save(path, *_stepped(make()))
    content = torch.load(path)
    change(content["state_dict"])
    torch.save(content, path)
    return path


def _last_made(kind):
    return lambda weights: weights.update({"2.weight": ODD[kind](weights["2.weight"])})


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", ODD)
def test_a_weight_that_cannot_be_copied(kind, tmp_path):
    path = _saved_with(tmp_path / "ckpt", _last_made(kind))
    assert_refused(path, *_stepped(mlp(4, 4, 4)), "2.weight")


def _on_ranks(path):
    for stage in (2, 3):
        module = mlp(4, 4, 4)
        model, _ = shardq8.shard(module, torch.optim.AdamW(module.parameters()), stage)
        inputs = torch.ones(1, 4, device=ranks.device())
        with torch.no_grad():
            before = model(inputs)
            with pytest.raises(shardq8.CheckpointError, match="2.weight"):
                shardq8.load(path, model)
            assert model(inputs).equal(before)


def test_a_sparse_weight_on_several_ranks(on_devices, tmp_path):
    on_devices(_on_ranks, 2, _saved_with(tmp_path / "ckpt", _last_made("sparse")))


class _Versioned(nn.Linear):
    def __init__(self, version, strict=False):
        super().__init__(4, 4)
        self.version, self.strict = torch.tensor(version), strict

    def get_extra_state(self):
        return self.version

    def set_extra_state(self, version):
        if self.strict and version != self.version:
            raise RuntimeError("another version")
        self.version = version


def test_a_module_that_refuses_its_extra_state(tmp_path):
    def make(version):
        return nn.Sequential(_Versioned(version), _Versioned(version, strict=True))

    shardq8.save(tmp_path / "ckpt", *_stepped(make(1)))
    assert_refused(tmp_path / "ckpt", *_stepped(make(2)), "another version")


@pytest.mark.parametrize("hook", ["pre", "post"])
def test_a_hook_that_refuses(hook, tmp_path):
    path, run = _saved_with(tmp_path / "ckpt", dict), _stepped(mlp(4, 4, 4))

    def refuse(*_):
        raise RuntimeError("not these")

    getattr(run[0][2], f"register_load_state_dict_{hook}_hook")(refuse)
    assert_refused(path, *run, "not these")


def test_a_buffer_that_cannot_be_written(tmp_path):
    def make():
        model = mlp(4, 4, 4)
        model[2].register_buffer("ids", torch.arange(3).expand(2, 3))
        return model

    assert_refused(_saved_with(tmp_path / "ckpt", dict, make), *_stepped(make()), "2.ids")


def test_a_lazy_module_stays_lazy(tmp_path):
    path = _saved_with(tmp_path / "ckpt", dict)
    model = nn.Sequential(nn.LazyLinear(4), nn.Tanh(), nn.Linear(4, 5))
    with pytest.raises(shardq8.CheckpointError, match="2.weight"):
        shardq8.load(path, model)
    assert model(torch.ones(7)).shape == (5,)


def test_an_ordinary_load_copies_no_weights(tmp_path):
    def make():
        return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))

    shardq8.save(tmp_path / "ckpt", *_stepped(make()))
    with mock.patch.object(restoring, "Undo") as undo:
        shardq8.load(tmp_path / "ckpt", *_stepped(make()))
    undo.assert_not_called()


def test_fabric_with_an_object_that_refuses(tmp_path):
    fabric = Fabric(accelerator="cpu", strategy=shardq8.fabric.ShardQ8Strategy(), devices=1)
    fabric.launch()

    def job(rate):
        model, optimizer = _stepped(mlp(4, 4, 4))
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, rate)
        return {"model": model, "optimizer": optimizer, "schedule": schedule, "step": rate}

    fabric.save(tmp_path / "ckpt", {**job(0.5), "scaler": {}})
    state = {**job(0.9), "scaler": torch.amp.GradScaler("cpu")}

    def held():
        run = snapshot(state["model"], state["optimizer"])
        return [run, copy.deepcopy(state["schedule"].state_dict()), state["step"]]

    before = held()
    with pytest.raises(RuntimeError, match="source state dict is empty"):
        fabric.load(tmp_path / "ckpt", state)
    assert_identical(held(), before)


@pytest.mark.parametrize("where", ["weight", "class"])
def test_control_characters_from_a_file_are_escaped(where, tmp_path):
    name = "a\x1b[2J\x07"
    path = _saved_with(tmp_path / name, lambda weights: weights.update({name: torch.ones(1)}))
    if where == "class":  # which torch's own error repeats
        path.write_bytes(b"\x80\x02c" + name.encode() + b"\nx\n.")
    with pytest.raises(shardq8.CheckpointError) as caught:
        shardq8.load(path, *sharded_run())
    assert str(caught.value).isprintable()
    assert "\x1b" not in "".join(traceback.format_exception(caught.value))
