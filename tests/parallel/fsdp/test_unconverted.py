"""Optimizers that shardq8 does not convert, at stage 3 beside DDP."""

import functools
import warnings

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy
from torch import nn, optim
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.utils.data import DataLoader

import shardq8
from tests import ranks
from tests.integrations.lightning.common import trainer
from tests.parallel.fsdp import harness
from tests.parallel.fsdp.harness import WIDTH, Net, batch, snapshot
from tests.parallel.fsdp.test_under_lightning import Module


class Fused(optim.AdamW):
    def __init__(self, params):
        super().__init__(params, lr=0.05, eps=0.01, fused=True)

    def step(self, closure=None):
        return super().step(closure)


class Lookahead(optim.Optimizer):
    """As in most libraries, it does not call Optimizer's constructor."""

    def __init__(self, inner):
        self.inner, self.param_groups, self.defaults = inner, inner.param_groups, inner.defaults
        self.slow = {}

    def step(self, closure):
        self.inner.step(closure)
        for param in self.param_groups[0]["params"]:
            slow = self.slow.setdefault(param, param.data.clone())
            param.data.copy_(slow.lerp_(param.data, 0.5))

    def zero_grad(self):
        self.inner.zero_grad()


class Flat(optim.Optimizer):
    """It makes the weights views of one buffer, as fused optimizers in other libraries do."""

    def __init__(self, params):
        super().__init__(params := list(params), {})
        self.flat = nn.utils.parameters_to_vector(params).detach()
        nn.utils.vector_to_parameters(self.flat, params)


OPTIMIZERS = {
    "adafactor": functools.partial(optim.Adafactor, lr=0.05),
    "adadelta": functools.partial(optim.Adadelta, foreach=True),
    "fused": Fused,
    "lookahead": lambda params: Lookahead(shardq8.AdamW8bit(params, 0.05, eps=0.01, codec="fp32")),
    "lbfgs": functools.partial(optim.LBFGS, lr=0.1, max_iter=1),
}


def _job(name, stage):
    torch.manual_seed(0)
    net = Net().to(ranks.device())
    optimizer = OPTIMIZERS[name](net.parameters())
    if not stage:
        return nn.parallel.DistributedDataParallel(net), optimizer
    return shardq8.shard(net, optimizer, stage)


def _train(model, optimizer, steps):
    """The six samples of a step are the same on any number of ranks."""

    def closure():
        optimizer.zero_grad()
        x = batch(number, rows=6, rank=0)[dist.get_rank() :: dist.get_world_size()]
        (loss := model(x).square().mean()).backward()
        return loss

    for number in steps:  # noqa: B007
        optimizer.step(closure)
    return snapshot(model.module)


def _quieten():
    harness.quieten()
    warnings.filterwarnings("ignore", "shardq8 leaves the optimizer")


def _as_under_ddp(names):
    _quieten()
    for name in names:
        found, expected = (_train(*_job(name, stage), range(3)) for stage in (3, 0))
        torch.testing.assert_close(
            found, expected, atol=2e-5, rtol=2e-5, msg=f"{name}: {{}}".format
        )


def test_they_give_ddps_result(on_devices):
    is_cpu = on_devices.keywords["transport"] != "nccl"
    on_devices(_as_under_ddp, 2, list(OPTIMIZERS) if is_cpu else ["adadelta"])


SAVES = [("adafactor", "single"), ("adadelta", "sharded")]


def _saves(folder):
    _quieten()
    expected = []
    for name, layout in SAVES:
        _train(*(job := _job(name, 3)), range(2))
        shardq8.save(folder / name, *job, layout=layout)
        expected.append(_train(*_job(name, 0), range(4)))
    return expected


def _resumes(folder, expected):
    _quieten()
    for (name, _), weights in zip(SAVES, expected, strict=True):
        for stage in (1, 3):
            model, optimizer = _job(name, stage)
            shardq8.load(folder / name, model, optimizer)
            found = _train(model, optimizer, range(2, 4))
            torch.testing.assert_close(found, weights, atol=2e-5, rtol=2e-5)
    return len(optimizer.state[model.module.first.weight]["square_avg"].to_local())


def test_they_resume_on_other_ranks_with_their_state_sharded(tmp_path):
    expected = ranks.run(_saves, 2, tmp_path)[0]
    assert ranks.run(_resumes, 3, tmp_path, expected) == [3, 3, 1]


class Factored(Module):
    def configure_optimizers(self):
        return OPTIMIZERS["adafactor"](self.parameters())


def _under_lightning(path):
    _quieten()
    strategy = functools.partial(shardq8.ShardQ8Strategy, 3, activation_checkpointing=True)
    data = DataLoader(batch(0, rows=8), batch_size=2)
    options = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.1, "limit_val_batches": 0}
    trainer(DDPStrategy(), **options).fit(expected := Factored(), data)
    (first := trainer(strategy(), max_epochs=1, **options)).fit(Factored(), data)
    first.save_checkpoint(path)
    trainer(strategy(), **options).fit(found := Factored(), data, ckpt_path=path)
    torch.testing.assert_close(snapshot(found), snapshot(expected), atol=2e-5, rtol=2e-5)


def test_one_resumes_under_lightning_with_recomputed_blocks(tmp_path):
    ranks.run(_under_lightning, 2, tmp_path / "last.ckpt")


def _refusals():
    _quieten()
    sparse = lambda: nn.Embedding(9, WIDTH, sparse=True)  # noqa: E731
    for make_net, make_optimizer, why in [
        (Net, Flat, "tensors of its own"),
        (Net, functools.partial(optim.Rprop, differentiable=True), "differentiable"),
        (Net, functools.partial(ZeroRedundancyOptimizer, optimizer_class=optim.SGD), "one rank"),
        (sparse, optim.SparseAdam, "sparse gradients"),
    ]:
        net = make_net()
        with pytest.raises(ValueError, match=f"Stage 3 cannot run .*{why}.* Use stage=2"):
            shardq8.shard(net, make_optimizer(list(net.parameters())), 3)
        assert all(type(param) is nn.Parameter for param in net.parameters())

    net = _job("adafactor", 3)[0].module
    with pytest.raises(ValueError, match="tensors of its own"):
        shardq8.shard(net, Flat(net.parameters()), 3)
    # This is how an extension's kernel asks for a tensor's memory.
    with torch._C.DisableTorchFunctionSubclass(), pytest.raises(RuntimeError, match="data pointer"):
        net.first.weight.data_ptr()


def test_those_that_would_be_wrong_are_refused():
    ranks.run(_refusals, 2)
