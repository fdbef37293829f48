"""What only goes wrong where tensors are on more than one device."""

import collections
import copy
import os
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from lightning.fabric import Fabric
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy
from torch.distributed.tensor import Shard

import shardq8
import shardq8.fabric
from shardq8.callbacks import QuantizedCheckpoint
from shardq8.comm import group as collectives
from shardq8.comm.group import Group
from tests import pretend_gpu, ranks
from tests.checkpoint.common import sharded_run, snapshot
from tests.integrations.lightning.common import Plain, both_stages, fit
from tests.models import Awkward, assert_identical, mlp, train, without_names
from tests.optim.placement import common as engines

pytestmark = pytest.mark.nccl
counts_waits = pytest.mark.skipif(torch.cuda.is_available(), reason="the GPUs here are real")


def on_gpus(function, *args, size=2):
    return ranks.run(function, size, *args, transport="nccl")


def _without_set_device(folder):
    for stage in (1, 2):
        module = mlp(64, 70, 3)
        model, optimizer = shardq8.shard(module, torch.optim.AdamW(module.parameters()), stage)
        model(torch.randn(4, 64).to(ranks.device())).sum().backward()
        optimizer.clip_grad_norm_(1.0)
        optimizer.step()
        with pytest.raises(ValueError, match="The ranks disagree"):
            shardq8.shard(mlp(4, 4 + dist.get_rank()), [], stage)
        plain = mlp(64, 70, 3)
        holders = (model, optimizer), (nn.parallel.DistributedDataParallel(plain),), (plain,)
        for holder in holders:
            for layout in ("single", "sharded"):
                shardq8.save(folder / layout, *holder, layout=layout, extra=stage)
                assert shardq8.load(folder / layout, *holder) == stage

    mesh = init_device_mesh("cuda", (2,))
    model = engines.placed(engines.Weights(engines.BOTH), mesh, {"odd": [Shard(0)]})
    optimizer = shardq8.LAMB8bit(model.parameters())
    engines.assign_grads(model, 0)
    optimizer.clip_grad_norm_(1.0)
    optimizer.step()
    optimizer.load_state_dict(optimizer.state_dict())
    assert torch.cuda.current_device() == 0


def test_nothing_needs_or_changes_the_current_device(tmp_path):
    on_gpus(_without_set_device, tmp_path)


Batch = collections.namedtuple("Batch", ["values", "note"])


class Nested(nn.Linear):
    def forward(self, batch, *, more):
        return super().forward(batch.values + more["values"][0]).square().sum()


def _inputs_from_the_host(stage):
    device, values = ranks.device(), torch.randn(4, 64)
    for device_ids in ([device.index], [device], [str(device)]):
        module = Nested(64, 70).to(device)
        plain = nn.parallel.DistributedDataParallel(copy.deepcopy(module), [device.index])
        options = {"device_ids": device_ids, "output_device": device_ids[0]}
        model, _ = shardq8.shard(module, torch.optim.AdamW(module.parameters()), stage, **options)
        losses = [each(Batch(values, "text"), more={"values": [values]}) for each in (model, plain)]
        assert_identical(*losses)
    with pytest.raises(ValueError, match=rf"device_ids=\[3\].*{device}"):
        shardq8.shard(module, [], stage, device_ids=[3])

    strategy = shardq8.fabric.ShardQ8Strategy(stage)
    fabric = Fabric(accelerator="cuda", strategy=strategy, devices=dist.get_world_size())
    fabric.launch()
    module = nn.Linear(64, 70)
    expected = module(values)
    model, _ = fabric.setup(module, torch.optim.AdamW(module.parameters()))
    torch.testing.assert_close(model(values).cpu(), expected)


@both_stages
@pytest.mark.parametrize("size", [1, 2])
def test_device_ids_moves_the_inputs_as_under_ddp(stage, size):
    on_gpus(_inputs_from_the_host, stage, size=size)


def _offloaded():
    def build(codec, **options):
        model = engines.fsdp(engines.Weights(engines.BOTH), **options)
        return model, shardq8.AdamW8bit(model.parameters(), lr=0.01, codec=codec)

    first, saving = build("lattice", offload_policy=CPUOffloadPolicy())
    engines.train(first, saving, 3)
    weights, state = copy.deepcopy((first.state_dict(), saving.state_dict()))
    engines.train(first, saving, 1, first=3)  # its update comes from the decoded state, unrounded
    for options in ({"offload_policy": CPUOffloadPolicy()}, {}):
        for codec in ("fp32", "dynamic", None):
            second, loading = build(codec, **options)
            second.load_state_dict(weights)
            if codec is None:
                loading = torch.optim.AdamW(second.parameters())
            loading.load_state_dict(state if codec else shardq8.export_state_dict(state))
            engines.train(second, loading, 1, first=3)
            tolerance = 5e-3 if codec == "dynamic" else 1e-5
            actual, expected = engines.whole(second), engines.whole(first)
            torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance)


def test_offloaded_shards_export_and_change_their_codec():
    on_gpus(_offloaded)


def _waits_of_a_step():
    def engines_for(make):
        yield (module := Awkward()), make(module.parameters())
        yield shardq8.shard(module := Awkward(), make(module.parameters()))
        yield (module := engines.fsdp(engines.Weights(engines.BOTH))), make(module.parameters())

    for cls in (shardq8.AdamW8bit, shardq8.LAMB8bit):
        for model, optimizer in engines_for(lambda params, c=cls: c(params, skip_nonfinite=True)):
            for step in range(2):
                model(step).backward()
                with pretend_gpu.watch() as seen:
                    optimizer.clip_grad_norm_(1.0)
                    optimizer.step()
                optimizer.zero_grad()
            assert seen.launches
            assert not seen.waits


@counts_waits
def test_clipping_norms_and_skipping_never_wait_for_the_device():
    on_gpus(_waits_of_a_step)


def _gathered(path, staging_bytes):
    alone = Awkward(torch.bfloat16)
    module = copy.deepcopy(alone)
    expected, optimizer = (
        shardq8.AdamW8bit(each.parameters(), master_weights=True) for each in (alone, module)
    )
    model, optimizer = shardq8.shard(module, optimizer, bucket_cap_mb=0.03)
    train(alone, expected, 2)
    train(model, optimizer, 2)
    carry = Group.all_gather_into
    sizes = {"_STAGING_BYTES": staging_bytes, "_LEAST_MESSAGE_BYTES": 1}
    with (
        mock.patch.multiple(collectives, **sizes),
        mock.patch.object(Group, "all_gather_into", autospec=True, side_effect=carry) as gather,
    ):
        shardq8.save(path, model, optimizer)
    saved = torch.load(path, "cpu")["optimizer_states"][0]
    assert_identical(without_names(saved), without_names(expected.state_dict()))
    return gather.call_count


def test_the_single_layout_gathers_packed_bytes_in_few_collectives(tmp_path):
    assert on_gpus(_gathered, tmp_path / "ckpt", 1 << 24, size=3) == [2] * 3  # where, and what
    assert on_gpus(_gathered, tmp_path / "ckpt", 3 * 4099, size=3)[0] > 5


def _gloo_fails(folder):
    working = os.environ["GLOO_SOCKET_IFNAME"]
    os.environ["GLOO_SOCKET_IFNAME"] = "absent0"
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run = sharded_run(1)
    assert sum("GLOO_SOCKET_IFNAME" in str(each.message) for each in caught) == 1 - dist.get_rank()
    shardq8.save(folder / "ckpt", *run, "sharded", "kept")
    assert shardq8.load(folder / "ckpt", *run) == "kept"
    for extra in ("first", "second"):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            saved = shardq8.save(folder / "ckpt", *run, "sharded", extra, background=True)
        said = sum("absent0" in str(each.message) for each in caught)
        assert said == (extra == "first" and dist.get_rank() == 0)
        assert saved.done()
        assert shardq8.load(folder / "ckpt", *run) == extra

    module, callback = Plain(), QuantizedCheckpoint(folder, layout="sharded", background=True)
    with pytest.raises(ConnectionError, match="GLOO_SOCKET_IFNAME"):
        fit(module, shardq8.ShardQ8Strategy(), callbacks=[callback])
    assert module.global_step == 0

    os.environ["GLOO_SOCKET_IFNAME"] = working
    run = sharded_run(2)
    os.environ["GLOO_SOCKET_IFNAME"] = "absent0"  # too late to matter
    shardq8.save(folder / "ckpt", *run, "sharded", background=True).result()
    shardq8.load(folder / "ckpt", *(loaded := sharded_run(seed=1)))
    for each in (run, loaded):
        train(*each, 1, first=2)
    assert_identical(snapshot(*loaded), snapshot(*run))


def test_a_cluster_where_gloo_fails_shows_at_set_up(tmp_path):
    on_gpus(_gloo_fails, tmp_path)


def _back_on_the_host(stage):
    module = torch.nn.Linear(4, 4).to(ranks.device())
    optimizer = torch.optim.AdamW(module.parameters())
    model, _ = shardq8.shard(module, optimizer, stage, device_ids=[ranks.device()])
    assert model(torch.ones(4, device="cpu")).is_cuda
    with torch.no_grad():
        assert model.cpu()(torch.ones(4, device="cpu")).is_cpu


@pytest.mark.nccl
@pytest.mark.parametrize("stage", [1, 2, 3])
def test_inputs_stay_on_the_host_once_the_model_is_there(run_ranks, stage):
    run_ranks(_back_on_the_host, 1, stage, transport="nccl")
