"""bitsandbytes' 8-bit state, loaded where the ranks' shards begin inside its blocks."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import shardq8
from tests import ranks
from tests.checkpoint.peers import common
from tests.checkpoint.peers.common import ALL, SAVED, Net, adamw

bnb = pytest.importorskip("bitsandbytes")


def _decoded(entry, number):
    values = entry[f"state{number}"]
    if values.is_floating_point():
        return values.clone()
    absmax, code = entry[f"absmax{number}"], entry[f"qmap{number}"]
    return bnb.functional.dequantize_blockwise(values, absmax=absmax, code=code, blocksize=256)


def _resumed(path):
    found = {}
    for stage, codec in ((2, "fp32"), (3, "fp32"), ("FSDP2", "fp32"), (3, "dynamic"), (3, None)):
        model = net = Net(seed=1).to(ranks.device())
        if stage == "FSDP2":
            fully_shard(net, mesh=init_device_mesh(ranks.device().type, (dist.get_world_size(),)))
            optimizer = shardq8.convert(adamw(net), codec=codec)
            optimizer.load_state_dict(torch.load(path)["optimizer"])
            found[stage, codec] = common.moments(net, optimizer), None
            continue
        model, optimizer = shardq8.shard(net, adamw(net), stage=stage, codec=codec)
        shardq8.load(path, model, optimizer)
        moments = common.moments(net, optimizer)
        common.train(model, optimizer, range(SAVED, ALL))
        found[stage, codec] = moments, common.weights(net)
    return found


def test_its_state_resumes_on_sharded_weights(tmp_path, on_devices):
    theirs = adamw(net := Net(), bnb.optim.AdamW8bit)
    common.train(net, theirs, range(SAVED))
    torch.save({"model": net.state_dict(), "optimizer": theirs.state_dict()}, tmp_path / "saved")
    trained = {name: param for name, param in net.named_parameters() if param.requires_grad}
    expected = {name: [_decoded(theirs.state[p], n) for n in (1, 2)] for name, p in trained.items()}
    assert theirs.state[net.first.weight]["state1"].dtype == torch.uint8
    before = common.weights(net)
    common.train(net, theirs, range(SAVED, ALL))

    for (_, codec), (moments, weights) in on_devices(_resumed, 2, tmp_path / "saved")[0].items():
        for name, param in trained.items():
            first, second = expected[name]
            pairs = {"exp_avg": first.where(second != 0, 0), "exp_avg_sq": second}
            for key, values in pairs.items():
                limit = 1e-6 if codec == "fp32" else 0.05
                assert (moments[name][key] - values).norm() <= limit * values.norm(), (name, key)
            if weights:
                assert (weights[name] - param).norm() < 0.1 * (param - before[name]).norm()
