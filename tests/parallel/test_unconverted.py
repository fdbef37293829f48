"""Optimizers that we cannot quantize run beside ours as they do under DDP."""

import copy
import warnings

import numpy
import pytest
import schedulefree
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import shardq8
from tests import ranks
from tests.models import assert_identical


class Net(nn.Module):
    """`ours` is for an optimizer that is converted, and the rest for one that is not."""

    def __init__(self, sparse=False, dtype=torch.float32, strided=False):
        super().__init__()
        torch.manual_seed(0)
        self.rest = nn.ModuleDict({"tokens": nn.Embedding(50, 64, sparse=sparse)})
        self.ours = nn.Linear(64, 80)
        if not sparse:
            self.rest["head"] = nn.Linear(80, 8, dtype=dtype)
        if strided:
            self.rest.head.weight.data = self.rest.head.weight.data.t().contiguous().t()
        self.to(ranks.device())

    def forward(self, tokens):
        hidden = self.ours(self.rest.tokens(tokens)).tanh()
        if "head" in self.rest:
            hidden = self.rest.head(hidden.to(self.rest.head.bias.dtype))
        return (hidden - 1).square().mean()


class Cautious(optim.AdamW):
    """Its own step looks across all of its parameters."""

    def step(self, closure=None):
        nn.utils.clip_grad_norm_(self.param_groups[0]["params"], 0.01, norm_type=1)
        return super().step(closure)


def _schedule_free(params):
    optimizer = schedulefree.AdamWScheduleFree(params, lr=0.05)
    optimizer.train()
    return optimizer


CASES = {
    "Adafactor": (optim.Adafactor, {}),
    "LBFGS": (lambda params: optim.LBFGS(params, lr=0.1, max_iter=2), {}),
    "AdamWScheduleFree": (_schedule_free, {}),
    "Cautious": (lambda params: Cautious(params, lr=0.05), {"strided": True}),
    "ZeroRedundancyOptimizer": (lambda params: ZeroRedundancyOptimizer(params, optim.AdamW), {}),
    "AdamW": (optim.AdamW, {"dtype": torch.float64}),
    "SparseAdam": (lambda params: optim.SparseAdam(params, lr=0.05), {"sparse": True}),
    "Adagrad": (optim.Adagrad, {"sparse": True}),
}


def _names():
    """NCCL reduces no sparse gradients, for DDP either."""
    return [
        name for name in CASES if ranks.device().type == "cpu" or "sparse" not in CASES[name][1]
    ]


def _build(name, stage):
    make, options = CASES[name]
    module = Net(**options)
    optimizers = [
        optim.AdamW(module.ours.parameters(), eps=0.01),
        make([*module.rest.parameters()]),
    ]
    if stage is None:
        return DistributedDataParallel(module), optimizers
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        model, _ = shardq8.shard(module, optimizers, stage, codec="fp32", bucket_cap_mb=0.004)
    said = [str(each.message) for each in seen if "shardq8" in str(each.message)]
    assert len(said) == (dist.get_rank() == 0)
    assert all(f"optimizer {name} as it is" in text for text in said)
    assert [type(each).__name__ for each in optimizers] == ["AdamW8bit", name]
    return model, optimizers


def _train(model, optimizers, steps):
    """The ranks divide the same six rows, whatever their number."""
    for step in steps:
        tokens = torch.randint(50, (6, 5), generator=torch.Generator().manual_seed(step))
        own = tokens.chunk(dist.get_world_size())[dist.get_rank()].to(ranks.device())

        def closure(own=own):
            model.zero_grad()
            with model.no_sync():
                model(own[:, :2]).backward()
            model(own[:, 2:4]).backward()
            model(own[:, 4:]).backward()
            return torch.ones(())  # LBFGS must decide alike on every rank

        closure()
        optimizers[0].step()
        optimizers[1].step(*[closure] * isinstance(optimizers[1], optim.LBFGS))
    return copy.deepcopy(model.module.state_dict())


def _follows_ddp(stage, folder):
    results = {}
    for name in _names():
        expected = _train(*_build(name, None), range(4))
        model, optimizers = _build(name, stage)
        _train(model, optimizers, range(2))
        for layout in ("single", "sharded"):
            shardq8.save(folder / f"{name} {layout}", model, optimizers, layout)
        results[name] = _train(model, optimizers, range(2, 4))
        torch.testing.assert_close(results[name], expected, rtol=0, atol=1e-5, msg=name)
        ranks.assert_same_on_all_ranks(t.contiguous() for t in results[name].values())
        assert shardq8.state_size(optimizers[1]).bytes > 0
        rest = model.module.rest.parameters()
        assert all(p.grad.is_sparse or p.grad.stride() == p.stride() for p in rest)

        model, optimizers = _build(name, stage)
        shardq8.load(folder / f"{name} sharded", model, optimizers)
        assert_identical(_train(model, optimizers, range(2, 4)), results[name], (name,))
    return results


def _resumes(stage, folder, expected):
    for name in _names():
        model, optimizers = _build(name, stage)
        shardq8.load(folder / f"{name} single", model, optimizers)
        actual = _train(model, optimizers, range(2, 4))
        torch.testing.assert_close(
            actual, expected[name], rtol=0, atol=1e-4, msg=name, check_device=False
        )


@pytest.mark.parametrize("stage", [1, 2])
def test_they_follow_ddp_and_resume_on_other_ranks(on_devices, stage, tmp_path):
    expected = on_devices(_follows_ddp, 2, stage, tmp_path)[0]
    on_devices(_resumes, 3, 3 - stage, tmp_path, expected)


class Irregular(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(nn.Linear(64, 64) for _ in range(4)).to(ranks.device())

    def forward(self, batch, rank):
        """The second layer is reused, the third is for rank 0 alone, and the last is never used."""
        hidden = self.layers[0](batch)
        for _ in range(2):
            hidden = checkpoint(self.layers[1], hidden, use_reentrant=True)
        return (self.layers[2](hidden) if rank == 0 else hidden).square().mean()


def _irregular():
    module, alone, rank = Irregular(), Irregular(), dist.get_rank()
    batches = torch.randn(2, 4, 64).to(ranks.device())
    # The first layer has two optimizers, and its weight is cut in two ways.
    ours, theirs = (
        [
            optim.SGD(each.layers[0].parameters(), lr=0.1, momentum=0.9),
            optim.Muon([each.layers[0].weight], lr=1e-5),
            optim.Adadelta([each.layers[0].bias, *each.layers[1:].parameters()]),
        ]
        for each in (module, alone)
    )
    with warnings.catch_warnings(action="ignore"):
        model, _ = shardq8.shard(module, ours, 2, codec="fp32", bucket_cap_mb=0.01)
    for _ in range(3):
        model(batches[rank], rank).backward()
        (alone(batches[0], 0) + alone(batches[1], 1)).div(2).backward()
        for each, optimizers in ((module, ours), (alone, theirs)):
            nn.utils.clip_grad_norm_(each.parameters(), 0.05)
            assert each.layers[3].weight.grad is None
            for optimizer in optimizers:
                optimizer.step()
            each.zero_grad()
    torch.testing.assert_close(module.state_dict(), alone.state_dict(), rtol=0, atol=2e-6)


def test_unused_reused_and_shared_parameters_at_stage_2(on_ranks):
    on_ranks(_irregular, 2)


def _around_ours(path):
    def build():
        module = Net()
        optimizer = ZeroRedundancyOptimizer(
            module.rest.parameters(), shardq8.AdamW8bit, min_8bit_size=0
        )
        return DistributedDataParallel(module), [
            shardq8.AdamW8bit(module.ours.parameters()),
            optimizer,
        ]

    unbroken, resumed = build(), build()
    _train(*unbroken, range(2))
    shardq8.save(path, *unbroken)
    shardq8.load(path, *resumed)
    assert_identical(_train(*resumed, range(2, 4)), _train(*unbroken, range(2, 4)))


def test_zero_redundancy_around_ours_resumes(on_devices, tmp_path):
    on_devices(_around_ours, 2, tmp_path / "ckpt")


def test_the_warning_names_the_cost_and_our_equivalent():
    module = nn.Linear(1000, 250, bias=False)
    message = "Cautious as it is.*subclass.*state and its gradients.*976.56 KiB.*shardq8.AdamW8bit"
    with pytest.warns(UserWarning, match=message):
        shardq8.shard(module, Cautious(module.parameters()), 2)


def test_a_checkpoint_that_does_not_fit_changes_nothing(tmp_path):
    def build(second):
        module = nn.Linear(64, 64)
        optimizers = [optim.Adadelta([module.weight]), second(module)]
        module(torch.randn(64)).sum().backward()
        for optimizer in optimizers:
            optimizer.step()
        return module, optimizers

    for saved, message in [
        (lambda module: optim.Adadelta(module.parameters()), "does not fit this Adadelta"),
        (lambda module: shardq8.AdamW8bit([module.bias]), "8-bit state.*shardq8.convert"),
    ]:
        shardq8.save(tmp_path / "ckpt", *build(saved))
        module, optimizers = build(lambda module: optim.Adadelta([module.bias]))
        before = copy.deepcopy([each.state_dict() for each in (module, *optimizers)])
        with pytest.raises(shardq8.CheckpointError, match=message):
            shardq8.load(tmp_path / "ckpt", module, optimizers)
        assert_identical([each.state_dict() for each in (module, *optimizers)], before)


def _alone(stage):
    results = []
    for wrap in (
        lambda m, _: DistributedDataParallel(m),
        lambda m, o: shardq8.shard(m, o, stage)[0],
    ):
        module = Net()
        optimizers = [optim.Adafactor(part.parameters()) for part in (module.ours, module.rest)]
        with warnings.catch_warnings(action="ignore"):
            results.append(_train(wrap(module, optimizers), optimizers, range(3)))
    torch.testing.assert_close(*results, rtol=0, atol=1e-5)


@pytest.mark.parametrize("stage", [1, 2])
def test_a_job_in_which_nothing_is_converted_follows_ddp(on_devices, stage):
    on_devices(_alone, 2, stage)


def test_numpys_numbers_do_not_keep_its_checkpoint_from_loading(tmp_path):
    module = nn.Linear(3, 3)
    shardq8.save(tmp_path / "a", module, optim.Adadelta(module.parameters(), numpy.float64(0.25)))
    shardq8.load(tmp_path / "a", module, resumed := optim.Adadelta(module.parameters()))
    assert resumed.param_groups[0]["lr"] == 0.25
