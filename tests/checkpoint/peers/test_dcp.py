"""Folders of torch.distributed.checkpoint, as Lightning's strategies and plain FSDP2 write them."""

import json
import pickle
import random
import shutil
from unittest import mock

import fsspec
import lightning.fabric
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import Shard, distribute_tensor

import shardq8
import shardq8.fabric
from shardq8.cli import main
from tests import ranks
from tests.checkpoint.peers import common
from tests.checkpoint.peers.common import ALL, SAVED, STAGES, Net, adamw, by_torch

pytestmark = pytest.mark.keeps_ranks


def _fully_sharded(net, mesh=None):
    for unit in (*net.layers, net):
        fully_shard(unit, mesh=mesh or init_device_mesh("cpu", (2,)))
    return net


class _UnderModelParallel(common.Module):
    def configure_model(self):
        _fully_sharded(self.net, self.device_mesh["data_parallel"])


class _FsdpOnCpus(FSDPStrategy):
    def _setup_model(self, model):
        return FullyShardedDataParallel(model, device_id=self.root_device, **self.kwargs)


def _fabric(strategy):
    size = dist.get_world_size()
    (fabric := lightning.fabric.Fabric(accelerator="cpu", strategy=strategy, devices=size)).launch()
    return fabric


def _save_all(folder):
    fitted = common.fit(_UnderModelParallel(), ModelParallelStrategy(2, 1), 1)
    fitted.save_checkpoint(folder / "model-parallel")
    fsdp = _FsdpOnCpus(state_dict_type="sharded", auto_wrap_policy={Net})
    common.fit(common.Module(), fsdp, 1).save_checkpoint(folder / "fsdp")

    for name, options in {"plain": {}, "8-bit": {"cls": shardq8.AdamW8bit}}.items():
        optimizer = adamw(net := _fully_sharded(Net()), **options)
        common.train(net, optimizer, range(SAVED))
        weights, state = get_state_dict(net, optimizer)
        content = {"model": weights, "optim": state, "epoch": 7}
        dcp.save({"app": content}, checkpoint_id=folder / name)

    strategy = lightning.fabric.strategies.ModelParallelStrategy(
        lambda net, mesh: _fully_sharded(net, mesh["data_parallel"]), 2, 1
    )
    fabric = _fabric(strategy)
    model = fabric.setup(Net())
    optimizer = fabric.setup_optimizers(adamw(model))
    common.train(model, optimizer, range(SAVED))
    fabric.save(folder / "fabric", {"net": model, "adam": optimizer, "step": SAVED})


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    ranks.run(_save_all, 2, folder := tmp_path_factory.mktemp("dcp"))
    return folder


@pytest.fixture
def copy(saved, tmp_path):
    return shutil.copytree(saved / "plain", tmp_path / "copy")


def _trainer_resumes(path):
    for stage in STAGES:
        common.assert_trainer_resumes(path, stage)


@pytest.mark.parametrize("name", ["fsdp", "model-parallel"])
def test_the_trainer_resumes_at_each_stage_on_other_ranks(saved, name, run_ranks):
    run_ranks(_trainer_resumes, 3, saved / name)


def _loop_resumes(path):
    for stage in STAGES:
        assert common.assert_resumes(path, stage) == {"epoch": 7}
    common.assert_resumes(path, 2, step_in_backward=True, offload=True)


def test_a_plain_loop_resumes_at_each_stage(saved, on_devices):
    on_devices(_loop_resumes, 3, saved / "plain")


def _fabric_resumes(path):
    for stage in (1, 3):
        fabric = _fabric(shardq8.fabric.ShardQ8Strategy(stage, "fp32"))
        model, optimizer = fabric.setup(net := Net(seed=1), adamw(net))
        assert fabric.load(path, {"net": model, "adam": optimizer}) == {"step": SAVED}
        common.train(model, optimizer, range(SAVED, ALL))
        common.assert_close(common.weights(net), by_torch(ALL)[0])


def test_fabric_resumes_under_its_own_keys(saved, run_ranks):
    run_ranks(_fabric_resumes, 3, saved / "fabric")


def _in_8_bits(path):
    net = Net(seed=1)
    model, optimizer = shardq8.shard(net, adamw(net), stage=3)
    shardq8.load(path, model, optimizer)
    found = common.moments(net, optimizer)
    common.train(model, optimizer, range(SAVED, ALL))
    return found, common.weights(net)


@pytest.mark.parametrize("name", ["plain", "8-bit"])
def test_it_goes_on_in_8_bits(saved, name, run_ranks):
    moments, weights = run_ranks(_in_8_bits, 3, saved / name)[0]
    for key, expected in by_torch(SAVED)[1].items():
        for moment in ("exp_avg", "exp_avg_sq"):
            assert (moments[key][moment] - expected[moment]).norm() < 0.1 * expected[moment].norm()
        way = (by_torch(ALL)[0][key] - by_torch(SAVED)[0][key]).norm()
        assert (weights[key] - by_torch(ALL)[0][key]).norm() < 0.1 * way


def _elements_read(path):
    net, counts, read = Net(seed=1), [], dcp.FileSystemReader.read_data
    model, optimizer = shardq8.shard(net, adamw(net), stage=3)

    def counting(reader, plan, planner):
        counts.extend(item.lengths.numel() for item in plan.items)
        return read(reader, plan, planner)

    with mock.patch.object(dcp.FileSystemReader, "read_data", counting):
        shardq8.load(path, model, optimizer)
    return sum(counts)


def test_at_stage_3_a_rank_takes_only_its_rows(saved, run_ranks):
    weights, moments = by_torch(SAVED)
    tensors = [*weights.values(), *(t for entry in moments.values() for t in entry.values())]
    for elements in run_ranks(_elements_read, 3, saved / "plain"):
        assert 0.25 < elements / sum(map(torch.numel, tensors)) < 0.4


@pytest.mark.parametrize("layout", ["single", "sharded"])
def test_it_resumes_after_convert(saved, layout, tmp_path, run_ranks):
    assert main(["convert", str(saved / "fsdp"), str(tmp_path / "ours"), "--to", layout]) == 0
    run_ranks(common.assert_trainer_resumes, 3, tmp_path / "ours", 3)


def test_inspect_counts_the_moments_and_convert_exports_the_weights(saved, tmp_path, capsys):
    assert main(["inspect", "--json", str(saved / "fsdp")]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["layout"], report["step"]) == ("torch.distributed.checkpoint", SAVED)
    trained = sum(param.numel() for param in Net().parameters() if param.requires_grad)
    assert report["optimizers"][0]["codecs"]["foreign"]["parameters"] == trained
    output = str(tmp_path / "weights.safetensors")
    assert main(["convert", str(saved / "plain"), output, "--to", "safetensors"]) == 0
    shardq8.load(output, net := Net(seed=1))
    common.assert_close(net.state_dict(), by_torch(SAVED)[0])


@pytest.mark.parametrize("cls", [torch.optim.AdamW, shardq8.AdamW8bit])
def test_an_optimizer_without_names_gets_the_state_by_name_at_a_url(saved, cls, tmp_path):
    fsspec.filesystem("memory").put(str(saved / "plain"), tmp_path.name, recursive=True)
    net, options = Net(seed=1), {"codec": "fp32"} if cls is shardq8.AdamW8bit else {}
    groups = [{"params": group["params"][::-1]} for group in adamw(net).param_groups]
    shardq8.load(f"memory://{tmp_path.name}", net, optimizer := cls(groups, **options))
    common.train(net, optimizer, range(SAVED, ALL))
    common.assert_close(net.state_dict(), by_torch(ALL)[0])


def _assert_refused(path, message, optimizer=adamw):
    net = Net(seed=1)
    with pytest.raises(shardq8.CheckpointError, match=message):
        shardq8.load(path, net, shardq8.convert(optimizer(net)))
    torch.testing.assert_close(net.state_dict(), Net(seed=1).state_dict(), rtol=0, atol=0)


def test_other_param_groups_are_refused(saved):
    _assert_refused(
        saved / "plain", "another param group", lambda net: torch.optim.AdamW(net.parameters())
    )
    _assert_refused(saved / "plain", "another rule", _adagrad)


def _adagrad(net):
    return torch.optim.Adagrad([{"params": group["params"]} for group in adamw(net).param_groups])


def _zeroed(path):
    path.write_bytes(bytes(path.stat().st_size))


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        (".metadata", lambda path: path.unlink(), "left out that hidden file"),
        (".metadata", lambda path: path.write_bytes(path.read_bytes()[:99]), "is damaged"),
        (".metadata", lambda path: path.write_bytes(pickle.dumps({})), "did not write it"),
        ("__1_0.distcp", lambda path: path.unlink(), "'__1_0.distcp' is missing"),
        ("__1_0.distcp", lambda path: path.write_bytes(path.read_bytes()[:-1]), "is truncated"),
        ("__1_0.distcp", _zeroed, "cannot read|does not unpickle"),
    ],
)
def test_damage_is_named_and_changes_nothing(copy, name, damage, message):
    damage(copy / name)
    _assert_refused(copy, message)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("place", [".metadata", "meta.pt", "a value"])
def test_a_files_code_runs_only_if_that_is_allowed(place, tmp_path):
    path, payload = tmp_path / "saved", common.Payload(tmp_path / "ran")
    value = payload if place == "a value" else 0
    dcp.save({"model": Net().state_dict(), "value": value}, checkpoint_id=path, no_dist=True)
    if place == "meta.pt":
        torch.save({"more": payload}, path / place)
    if place == ".metadata":
        index = dcp.FileSystemReader(path).read_metadata()
        index.storage_meta.modules = [payload]
        (path / place).write_bytes(pickle.dumps(index))
    _assert_refused(path, "makedirs.*weights_only=False")
    assert main(["convert", str(path), str(tmp_path / "out"), "--to", "single"]) != 0
    assert not (tmp_path / "ran").exists()
    shardq8.load(path, Net(), weights_only=False)
    assert (tmp_path / "ran").exists()


def _any_cuts(folder):
    """Saved shards are cut along any dimension, as under tensor parallelism, and may be empty."""
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for seed in range(8):
        rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
        shapes = [rng.choices([1, 2, 7, 40], k=rng.randint(1, 3)) for _ in range(3)]
        whole = {
            kind: {f"p{at}": torch.rand(s, generator=generator) for at, s in enumerate(shapes)}
            for kind in ("weight", "exp_avg", "exp_avg_sq")
        }

        def cut(values, rng=rng):
            return distribute_tensor(values, mesh, [Shard(rng.randrange(values.dim()))])

        net = nn.Module()
        for name, values in whole["weight"].items():
            net.register_parameter(name, nn.Parameter(torch.zeros_like(values)))
        optimizer = torch.optim.AdamW(net.parameters())
        names = rng.sample(list(whole["weight"]), 3)
        state = {
            name: {"step": torch.tensor(2.0)} | {k: cut(whole[k][name]) for k in list(whole)[1:]}
            for name in names
        }
        content = {
            "model": {name: cut(values) for name, values in whole["weight"].items()},
            "optimizer": {"state": state, "param_groups": [optimizer.defaults | {"params": names}]},
        }
        dcp.save(content, checkpoint_id=folder / str(seed))
        model, optimizer = shardq8.shard(net, optimizer, stage=1 + seed % 3, codec="fp32")
        shardq8.load(folder / str(seed), model, optimizer)
        torch.testing.assert_close(common.weights(net), whole["weight"], rtol=0, atol=0)
        for name, found in common.moments(net, optimizer).items():
            assert all(torch.equal(found[k], whole[k][name]) for k in list(whole)[1:]), seed


def test_any_shapes_in_any_cuts_arrive_exactly(tmp_path, run_ranks):
    run_ranks(_any_cuts, 3, tmp_path)
