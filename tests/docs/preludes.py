"""What each page's code takes for granted. Every block gets these objects anew."""

import os
import signal
from collections.abc import Callable
from typing import NamedTuple

import lightning
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import shardq8
from tests.integrations.transformers import common as hf
from tests.optim.placement import deepspeed_on_cpu


class Prelude(NamedTuple):
    names: Callable[[], dict]
    ranks: int = 2
    needs_transformers: bool = False
    then: Callable[[dict], None] | None = None
    """Checks what the page's last block has done, given its names."""


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(70, 70), nn.Linear(70, 70))

    def forward(self, batch):
        return self.layers(batch).square().mean()


class Module(lightning.LightningModule):
    """It ends the job after one step, since the pages' Trainers have no limit."""

    def training_step(self, batch):
        self.trainer.should_stop = True
        return self.net(batch)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def _plain():
    model = Net()
    return {
        "torch": torch,
        "dist": dist,
        "shardq8": shardq8,
        "rank": int(os.environ["RANK"]),
        "model": model,
        "optimizer": torch.optim.AdamW(model.parameters()),
        "batch": torch.randn(3, 70),
        "loader": list(torch.randn(20, 3, 70)),
    }


def _sharded():
    names = _plain()
    model, optimizer = shardq8.shard(names["model"], names["optimizer"], stage=2)
    model(names["batch"]).backward()
    optimizer.step()
    optimizer.zero_grad()
    return names | {"model": model, "optimizer": optimizer}


def _stepped():
    names = _plain()
    names["model"](names["batch"]).backward()
    shardq8.convert(names["optimizer"]).step()
    return names | {"param": names["model"].layers[0].weight}


def _lightning():
    module = Module()
    module.net = Net()
    return {"module": module, "loader": torch.utils.data.DataLoader(torch.randn(8, 70))}


def _has_saved_last(names):
    saved = torch.load("runs/my-job/last.ckpt")
    assert saved["optimizer_states"][0]["shardq8"]["rule"] == "adamw"


def _signalled_on_rank_1():
    names = _sharded()
    if dist.get_rank() == 1:
        names["optimizer"].register_step_post_hook(lambda *_: signal.raise_signal(signal.SIGTERM))
    return names | {"device": "cpu"}


def _has_stopped_at_step_10(names):
    assert shardq8.load("last.ckpt", names["model"], names["optimizer"]) == {"step": 10}


def _stage_3():
    libraries = {"lightning": lightning, "ShardQ8Strategy": shardq8.ShardQ8Strategy}
    return _plain() | libraries | {"Module": Module, "Net": Net}


def _large_trains(names):
    assert torch.load("weights.pt").keys() == {f"module.{key}" for key in Net().state_dict()}
    trainer = lightning.Trainer(
        strategy=shardq8.ShardQ8Strategy(stage=3), accelerator="cpu", devices=2, barebones=True
    )
    trainer.fit(module := names["Large"](), _lightning()["loader"])
    assert module.net(names["batch"]).isfinite()


def _transformers():
    os.environ["ACCELERATE_USE_CPU"] = "true"
    model, data = hf.tiny_model(), hf.samples(4)
    return {
        "model": model,
        "optimizer": torch.optim.AdamW(model.parameters()),
        "data": data,
        "loader": torch.utils.data.DataLoader(data),
    }


def _both_ran_on_two_ranks(names):
    assert names["trainer"].args.world_size == names["accelerator"].num_processes == 2
    assert isinstance(names["optimizer"].optimizer, shardq8.AdamW8bit)


def _pretrained():
    from transformers import AutoModelForCausalLM

    config = hf.tiny_model().config
    config.n_layer = 2  # so that it has blocks
    AutoModelForCausalLM.from_config(config).save_pretrained("pretrained")
    dist.barrier()
    rows = [sample["input_ids"] for sample in hf.samples(4)]
    return {"folder": "pretrained", "loader": torch.utils.data.DataLoader(rows)}


def _readme():
    from examples.finetune_pretrained import FineTuner

    names = _pretrained()
    return {"module": FineTuner(names["folder"]), "loader": names["loader"]}


def _has_exported(names):
    """The folder has the trained weights, which are two small steps from the pretrained ones."""
    from transformers import AutoModelForCausalLM

    trained = hf.weights_of(names["module"].model)
    start = hf.weights_of(AutoModelForCausalLM.from_pretrained("pretrained"))
    hf.assert_equal(hf.weights_of(AutoModelForCausalLM.from_pretrained("tuned")), trained)
    assert 0 < max((trained[name] - start[name]).abs().max() for name in start) < 2e-4


def _other_libraries():
    return _plain() | {
        "dcp": dcp,
        "fully_shard": fully_shard,
        "get_state_dict": get_state_dict,
        "set_state_dict": set_state_dict,
        "mesh": init_device_mesh("cpu", (dist.get_world_size(),)),
        "deepspeed": deepspeed_on_cpu.imported(),
        "config": {"train_micro_batch_size_per_gpu": 3, "zero_optimization": {"stage": 2}},
    }


def _deepspeed_steps(names):
    engine = names["engine"]
    engine.backward(engine(names["batch"]))
    engine.step()
    assert shardq8.state_size(names["optimizer"]).codes > 0


PRELUDES = {
    "README.md": Prelude(_readme, needs_transformers=True, then=_has_exported),
    "checkpoints.md": Prelude(_sharded),
    "lightning.md": Prelude(_lightning, ranks=1, then=_has_saved_last),
    "memory.md": Prelude(_plain, ranks=1),
    "migrating.md": Prelude(_other_libraries, needs_transformers=True, then=_deepspeed_steps),
    "optimizers.md": Prelude(_stepped, ranks=1),
    "pretrained.md": Prelude(_pretrained, needs_transformers=True, then=_has_exported),
    "stage-3.md": Prelude(_stage_3, then=_large_trains),
    "torchrun.md": Prelude(_signalled_on_rank_1, then=_has_stopped_at_step_10),
    "transformers.md": Prelude(_transformers, needs_transformers=True, then=_both_ran_on_two_ranks),
}
