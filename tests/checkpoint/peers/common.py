"""A job that another library begins and shardq8 finishes, to compare with torch.optim alone.

Every rank takes the same batches, so neither the library nor the number of ranks changes a step.
"""

import functools
import os

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

import shardq8
from tests import ranks
from tests.integrations.lightning.common import trainer

SAVED, ALL = 3, 6
WIDTH = 67  # so that shards end inside blocks, and ZeRO has to pad
STAGES = (1, 2, 3)
BATCHES = torch.randn(ALL, 8, WIDTH, generator=torch.Generator().manual_seed(0))


class Net(nn.Module):
    """Its layers have one shape, so that state on the wrong parameter would load."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.layers = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(4)))
        self.layers[1].requires_grad_(False)
        self.first, self.last = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(2))
        self.last.weight = self.first.weight
        self.register_buffer("shift", torch.randn(WIDTH))

    def forward(self, batch):
        hidden = self.first((batch.to(self.shift) + self.shift).to(self.first.weight.dtype))
        for layer in self.layers:
            hidden = hidden + layer(hidden).tanh()
        return (self.last(hidden).float() - batch.to(hidden.device)).square().mean()


def adamw(net, cls=torch.optim.AdamW, lr=0.01, **options):
    """Its groups have another order than the model, and hold the frozen parameters too."""
    members = list(net.named_parameters())[::-1]
    matrices = [param for name, param in members if name.endswith("weight")]
    vectors = [param for name, param in members if name.endswith("bias")]
    groups = [{"params": matrices}, {"params": vectors, "weight_decay": 0.5}]
    return cls(groups, lr=lr, eps=1e-3, **options)


def train(model, optimizer, steps):
    for step in steps:
        model(BATCHES[step]).backward()
        optimizer.step()
        optimizer.zero_grad()


def weights(net):
    with shardq8.gathered(net):
        return {name: values.to("cpu", copy=True) for name, values in net.state_dict().items()}


def moments(net, optimizer):
    found = {}
    for name, param in net.named_parameters():
        if param.requires_grad:
            with shardq8.moments(optimizer, param) as state:
                found[name] = {key: values.to("cpu", copy=True) for key, values in state.items()}
    return found


@functools.cache
def by_torch(steps, decay=1.0):
    """Returns the weights and the moments of one process, whose lr shrinks by `decay` per step."""
    optimizer = adamw(net := Net())
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, decay)
    for step in range(steps):
        train(net, optimizer, [step])
        scheduler.step()
    return net.state_dict(), moments(net, optimizer)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, dict(expected), rtol=1e-3, atol=1e-6)


def assert_resumes(path, stage, **options):
    """Loads into other weights and another lr, and takes the remaining steps."""
    net = Net(seed=1).to(ranks.device())
    model, optimizer = shardq8.shard(net, adamw(net, lr=1.0), stage=stage, codec="fp32", **options)
    extra = shardq8.load(path, model, optimizer)
    assert_close(moments(net, optimizer), by_torch(SAVED)[1])
    train(model, optimizer, range(SAVED, ALL))
    assert_close(weights(net), by_torch(ALL)[0])
    return extra


class Module(pl.LightningModule):
    def __init__(self, seed=0):
        super().__init__()
        self.net = Net(seed)

    def training_step(self, batch):
        return self.net(BATCHES[self.global_step])

    def configure_optimizers(self):
        optimizer = adamw(self.net)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def fit(module, strategy, epochs, ckpt_path=None):
    fitted = trainer(strategy, dist.get_world_size(), max_epochs=epochs, limit_val_batches=0)
    fitted.fit(module, DataLoader(range(SAVED)), ckpt_path=ckpt_path)
    return fitted


def assert_trainer_resumes(path, stage):
    fitted = fit(module := Module(seed=1), shardq8.ShardQ8Strategy(stage, "fp32"), 2, path)
    assert fitted.global_step == ALL
    assert_close(weights(module.net), by_torch(ALL, decay=0.7)[0])


class Payload:
    """Unpickling it makes a folder, which shows that a file's code has run."""

    def __init__(self, path):
        self._path = str(path)

    def __reduce__(self):
        return os.makedirs, (self._path, 0o777, True)
