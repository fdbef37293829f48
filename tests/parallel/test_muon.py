"""Each matrix has one owner, and the result is that of one process."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor

import shardq8
from benchmarks import shapes
from shardq8._compat import torch_private
from shardq8.optim.placement import matrices
from tests import pretend_gpu, ranks
from tests.models import assert_identical, without_names

SHAPES = [(32, 128), (128, 32), (35, 131), (6, 5), (32, 128)]


class Net(nn.Module):
    """Its loss is linear, so its gradients are chosen ones."""

    def __init__(self, dtype=torch.float32):
        super().__init__()
        torch.manual_seed(0)
        self.matrices = nn.ParameterList(torch.randn(shape).to(dtype) for shape in SHAPES)
        self.bias = nn.Parameter(torch.randn(5000).to(dtype))
        self.to(ranks.device())

    def forward(self, seed):
        generator = torch.Generator().manual_seed(seed)
        noises = (
            torch.randn(p.shape, generator=generator, device="cpu") for p in self.parameters()
        )
        return sum(
            (p * noise.to(p)).sum() for p, noise in zip(self.parameters(), noises, strict=True)
        )

    def optimizers(self, **options):
        classes = {shardq8.Muon8bit: self.matrices.parameters(), shardq8.AdamW8bit: [self.bias]}
        return [cls(params, lr=0.02, **options) for cls, params in classes.items()]


def _counting_newton_schulz():
    return mock.patch.object(torch_private, "newton_schulz", wraps=torch_private.newton_schulz)


def _follows_one_process(stage, folder, first):
    """Goes on from the checkpoints that another number of ranks has left."""
    calls = 0
    for number, (dtype, options) in enumerate(
        [(torch.float32, {"skip_nonfinite": True}), (torch.bfloat16, {"master_weights": True})]
    ):
        module, alone = Net(dtype), Net(dtype)
        module.matrices[2].data = module.matrices[2].data.t().contiguous().t()
        expected, paths = alone.optimizers(**options), [folder / f"{number}{s}" for s in "ab"]
        model, ours = shardq8.shard(module, module.optimizers(**options), stage, bucket_cap_mb=0.02)
        if first:
            shardq8.load(paths[0], model, ours)
            shardq8.load(paths[1], alone, expected)
        for step in range(first, first + 2):
            model.zero_grad()
            model(10 * step + dist.get_rank()).backward()
            for theirs, param in zip(alone.parameters(), module.parameters(), strict=True):
                theirs.grad = param.grad.full_tensor() if stage == 2 else param.grad.clone()
            with _counting_newton_schulz() as counted:
                for optimizer in ours:
                    optimizer.step()
            calls += counted.call_count
            for optimizer in expected:
                optimizer.step()
        assert_identical(module.state_dict(), alone.state_dict())
        shardq8.save(paths[0], model, ours, "sharded")
        shardq8.save(paths[1], model, ours)
        saved = torch.load(paths[1], "cpu")["optimizer_states"][0]
        assert_identical(without_names(saved), without_names(expected[0].state_dict()))
    return calls


@pytest.mark.parametrize("stage", [1, 2])
def test_any_world_size_gives_the_bits_of_one_process(on_ranks, stage, tmp_path):
    for first, size in ((0, 2), (2, 3)):
        calls = on_ranks(_follows_one_process, size, stage, tmp_path, first)
        assert sum(calls) == 4 * len(SHAPES)
        assert min(calls) > 0


def _waits(stage):
    module = Net()
    model, (muon, _) = shardq8.shard(module, module.optimizers(skip_nonfinite=True), stage)
    for step in range(3):
        model.zero_grad()
        model(step).backward()
        with pretend_gpu.watch() as seen:
            muon.clip_grad_norm_(1.0)
            muon.step()
    return seen.waits


@pytest.mark.nccl
@pytest.mark.skipif(torch.cuda.device_count() >= 2, reason="only pretend GPUs count waits")
@pytest.mark.parametrize("stage", [1, 2])
def test_a_step_never_waits_for_the_device(stage):
    assert ranks.run(_waits, 2, stage, transport="nccl") == [{}, {}]


def _under_fsdp2():
    kind, size = ranks.device().type, dist.get_world_size()
    if kind == "cuda":
        torch.cuda.set_device(ranks.device())
    line, square = (
        init_device_mesh(kind, (size,)),
        init_device_mesh(kind, (2, 2), mesh_dim_names=("a", "b")),
    )

    def by_tensor(mesh, *placements):
        def spread(module):
            for index, param in enumerate(module.matrices):
                module.matrices[index] = distribute_tensor(param.detach(), mesh, placements)

        return spread

    for spread, copies in [
        (lambda module: fully_shard(module, mesh=line), 1),
        (lambda module: fully_shard(module, mesh=square), 2),
        (by_tensor(line, Shard(1)), 1),
        (by_tensor(square, Shard(0), Shard(1)), 4),
    ]:
        module, alone = Net(), Net()
        spread(module)
        ours, expected = (each.optimizers(codec="fp32")[0] for each in (module, alone))
        for step in range(2):
            alone.zero_grad()
            alone(step).backward()
            for param, theirs in zip(module.matrices, alone.matrices, strict=True):
                param.grad = distribute_tensor(theirs.grad, param.device_mesh, param.placements)
            with _counting_newton_schulz() as counted:
                ours.step()
            expected.step()
        assert_identical(
            [p.full_tensor() for p in module.matrices], list(alone.matrices), (copies,)
        )
        calls = torch.tensor(counted.call_count).to(ranks.device())
        dist.all_reduce(calls)
        assert calls == copies * len(SHAPES)

    # Where shards end on the edges of blocks, 8-bit state has the bits of one process too.
    module = nn.Sequential(nn.Linear(128, 32, bias=False)).to(ranks.device())
    alone = copy.deepcopy(module)
    fully_shard(module, mesh=line)
    runs = [(each, shardq8.Muon8bit(each.parameters())) for each in (module, alone)]
    for each, optimizer in runs:
        for step in range(3):
            batch = torch.randn(8, 128, generator=torch.Generator().manual_seed(step))
            each(batch.to(ranks.device())).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    assert_identical(module[0].weight.full_tensor(), alone[0].weight)
    with shardq8.moments(runs[0][1], module[0].weight) as actual:
        assert_identical(actual, shardq8.export_state_dict(runs[1][1].state_dict())["state"][0])


def test_dtensors_of_any_placement_give_the_bits_of_one_process(on_devices):
    on_devices(_under_fsdp2, 4)


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 40), st.integers(1, 40)), min_size=1), st.integers(1, 9))
def test_no_rank_has_a_whole_matrix_more_work_than_another(found, size):
    loads = [0] * size
    for shape, owner in zip(found, matrices.choose_owners(found, [0] * size), strict=True):
        loads[owner] += matrices.cost(shape)
    assert max(loads) - min(loads) <= max(map(matrices.cost, found))


@pytest.mark.parametrize(("size", "limit"), [(8, 1.01), (64, 1.2)])
def test_llamas_matrices_are_balanced(size, limit):
    found, loads = (
        [s for layer in shapes.llama_7b()[1:-1] for s in layer if len(s) == 2],
        [0] * size,
    )
    matrices.choose_owners(found, loads)
    assert max(loads) <= limit * sum(map(matrices.cost, found)) / size


def _joins_later():
    module, alone = Net(), Net()
    first, *rest = module.matrices
    model, ours = shardq8.shard(module, torch.optim.Muon([first]), 2)
    expected = shardq8.Muon8bit([alone.matrices[0]])
    for step in range(3):
        for each, optimizer, later in ((model, ours, rest), (alone, expected, alone.matrices[1:])):
            if step == 1:
                optimizer.add_param_group({"params": list(later)})
            each(step).backward()
            optimizer.step()
            each.zero_grad()
    assert_identical(module.state_dict(), alone.state_dict())
    model(0).backward()
    assert type(rest[0].grad) is not torch.Tensor, "its gradient must still be sharded"


def test_matrices_that_join_later_get_an_owner(on_devices):
    on_devices(_joins_later, 2)
