"""Sharded parameters whose gradients are chosen, so that one process can take the same steps."""

import contextlib
import functools
import logging

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from tests import ranks
from tests.kernels.cases import ELEMENTWISE

# On 1 to 4 ranks their shards end on block edges. `narrow` has shards below min_8bit_size.
ALIGNED = {"wide": (13, 512), "narrow": (24, 256), "one_row": (1, 4100), "small": (7, 3)}
RAGGED = {"odd": (301, 67), "vector": (4099,), "conv": (25, 20, 3, 3), "two_rows": (2, 2100)}
BOTH = RAGGED | ALIGNED
# For loops over all rules: shards that are ragged, empty or aligned, and fp32 state.
FEW = {name: BOTH[name] for name in ("two_rows", "narrow", "small")}
FULL = StateDictOptions(full_state_dict=True)
_MOST_STATE = {
    "adam": {"amsgrad": True, "weight_decay": 0.1},
    "sgd": {"momentum": 0.9, "dampening": 0.1},
    "rmsprop": {"momentum": 0.9, "centered": True},
    "adagrad": {"initial_accumulator_value": 1},
}
RULES = {
    name: functools.partial(cls, **_MOST_STATE.get(name, {})) for name, cls in ELEMENTWISE.items()
}


class Weights(nn.Module):
    """Its loss is linear with small integer slopes, so any mean over ranks is exact."""

    def __init__(self, shapes, dtype=torch.float32):
        super().__init__()
        generator = torch.Generator().manual_seed(0)
        for name, shape in shapes.items():
            setattr(self, name, nn.Parameter(torch.randn(shape, generator=generator).to(dtype)))
        self.to(ranks.device())

    def forward(self, step):
        return sum((p * slope(p, step)).float().sum() for p in self.parameters())


def slope(param, step):
    return _slope(param.shape, step).to(param.device, param.dtype, copy=True)


@functools.cache
def _slope(shape, step):
    """Rows differ in size, so a scale that lands on the wrong block shows."""
    generator = torch.Generator().manual_seed(step)
    sizes = 2.0 ** (torch.arange(shape.numel()) // 300 % 4).view(shape)
    return torch.randint(-10, 11, shape, generator=generator) * 3 * sizes


def _set_device():
    """FSDP2 and DCP need it of their users."""
    if ranks.device().type == "cuda":
        torch.cuda.set_device(ranks.device())


def mesh_of(shape, names=None):
    _set_device()
    return init_device_mesh(ranks.device().type, shape, mesh_dim_names=names)


def fsdp(module, shape=None, **options):
    shape = shape or (dist.get_world_size(),)
    names = ("replicate", "shard")[-len(shape) :]
    return fully_shard(module, mesh=mesh_of(shape, names), **options)


def train(model, optimizer, steps, first=0):
    for step in range(first, first + steps):
        model(step).backward()
        optimizer.step()
        optimizer.zero_grad()


def placed(module, mesh, placements):
    """Distributes the named parameters by hand, as tensor parallelism does."""
    for name, places in placements.items():
        setattr(module, name, nn.Parameter(distribute_tensor(getattr(module, name), mesh, places)))
    return module


def assign_grads(model, step):
    for param in model.parameters():
        grad = slope(param, step)
        if isinstance(param, DTensor):
            grad = distribute_tensor(grad, param.device_mesh, param.placements)
        param.grad = grad


def joined(values):
    """A copy on the host. Offloaded shards must first go where the collectives run."""
    if isinstance(values, DTensor):
        values = values.detach().to(ranks.device()).full_tensor()
    return values.detach().to("cpu", copy=True)


def whole(model):
    return {name: joined(param) for name, param in model.named_parameters()}


@contextlib.contextmanager
def logged():
    lines, handler = [], logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logging.getLogger("shardq8").addHandler(handler)
    try:
        yield lines
    finally:
        logging.getLogger("shardq8").removeHandler(handler)


def dcp_state(model, optimizer, options=None):
    _set_device()
    return dict(
        zip(("model", "optim"), get_state_dict(model, optimizer, options=options), strict=True)
    )


def dcp_load(model, optimizer, folder, **planning):
    state = dcp_state(model, optimizer)
    dcp.load(state, checkpoint_id=folder, planner=dcp.DefaultLoadPlanner(**planning))
    with logged() as lines:
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optim"]
        )
    return lines
