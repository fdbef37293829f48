import copy
import math

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import shardq8
from tests import ranks
from tests.models import assert_identical, mlp
from tests.optim.placement.common import (
    ALIGNED,
    RAGGED,
    RULES,
    Weights,
    assign_grads,
    fsdp,
    mesh_of,
    placed,
    slope,
    train,
    whole,
)

pytestmark = pytest.mark.keeps_ranks


def _every_rule(shape):
    """Without a shape, the model is not sharded."""
    cases = [(name, torch.float32, {}) for name in RULES]
    cases += [
        ("adamw", torch.float32, {"codec": "dynamic"}),
        ("adamw", torch.bfloat16, {"codec": "lattice4"}),
        ("adamw", torch.bfloat16, {}),
        ("adamw", torch.bfloat16, {"backend": "reference"}),
        ("adamw", torch.bfloat16, {"master_weights": True}),
    ]
    found = {}
    for name, dtype, options in cases:
        model = fsdp(Weights(ALIGNED, dtype), shape) if shape else Weights(ALIGNED, dtype)
        settings = {"lr": 0.01, "backend": ranks.device().type} | options
        train(model, RULES[name](model.parameters(), **settings), 3)
        found[f"{name} {dtype} {options}"] = whole(model)
    return found


def test_shards_on_block_edges_give_the_bits_of_one_process(on_devices):
    (expected,) = on_devices(_every_rule, 1, None)
    for shape in ((2,), (4,), (2, 2)):
        for found in on_devices(_every_rule, math.prod(shape), shape):
            for case, weights in expected.items():
                assert_identical(found[case], weights, (shape, case))


def _ragged(shape, options):
    for name in ("adamw", "lamb", "lars"):
        models = fsdp(Weights(RAGGED), shape, **options), Weights(RAGGED)
        for model in models:
            train(model, RULES[name](model.parameters(), lr=0.01, codec="fp32"), 4)
        torch.testing.assert_close(*map(whole, models), rtol=0, atol=1e-6)

    model, exact, start = fsdp(Weights(RAGGED), shape, **options), Weights(RAGGED), Weights(RAGGED)
    optimizer = shardq8.AdamW8bit(
        model.parameters(), lr=0.01, backend=next(model.parameters()).device.type
    )
    train(model, optimizer, 6)
    train(exact, torch.optim.AdamW(exact.parameters(), lr=0.01), 6)
    for name, weight in whole(model).items():
        wanted = getattr(exact, name).cpu()
        assert (weight - wanted).norm() < 0.05 * (wanted - getattr(start, name).cpu()).norm(), name
    counts = [param.to_local().numel() for param in model.parameters()]
    size = shardq8.state_size(optimizer)
    assert (size.codes, size.fp32) == (2 * sum(counts), 0)
    assert size.scales == sum(4 * math.ceil(count / 128) for count in counts)
    assert [int(state["step"]) for state in optimizer.state.values()] == [6] * len(RAGGED)
    return min(counts)


@pytest.mark.parametrize("shape", [(3,), (2, 2)], ids=str)
def test_uneven_and_empty_shards_keep_8_bit_state_and_follow_torch(on_devices, shape):
    assert (0 in on_devices(_ragged, math.prod(shape), shape, {})) == (shape == (3,))


def test_cpu_offload(on_devices):
    on_devices(_ragged, 2, None, {"offload_policy": CPUOffloadPolicy(pin_memory=False)})


def _with_tensor_parallelism(make):
    mesh = mesh_of((2, 2), ("dp", "tp"))
    torch.manual_seed(0)
    alone = mlp(70, 132, 70)
    model = copy.deepcopy(alone)
    parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    fully_shard(model, mesh=mesh["dp"])
    optimizer = make(model.parameters(), codec="fp32")
    expected = make(alone.parameters(), codec="fp32")
    for batch in torch.randn(3, 8, 70).to(ranks.device()):
        model(batch.chunk(2)[mesh["dp"].get_local_rank()]).square().mean().backward()
        alone(batch).square().mean().backward()
        norm = nn.utils.clip_grad_norm_(alone.parameters(), 0.05)
        assert norm > 0.05
        torch.testing.assert_close(optimizer.clip_grad_norm_(0.05), norm)
        for each in (optimizer, expected):
            each.step()
            each.zero_grad()
    torch.testing.assert_close(whole(model), whole(alone))


def _lamb(params, **options):
    return shardq8.LAMB8bit(params, lr=0.1, eps=0.01, **options)


def test_fsdp2_over_tensor_parallelism_with_clipping(on_devices):
    on_devices(_with_tensor_parallelism, 4, _lamb)


def _on_several_meshes():
    mesh = mesh_of((2, 2), ("dp", "tp"))
    model = Weights(RAGGED | ALIGNED)
    placed(model, mesh, {"odd": [Shard(0), Shard(1)], "conv": [Replicate(), Shard(1)]})
    placed(model, mesh["tp"], {"vector": [Shard(0)], "small": [Replicate()]})
    placed(model, mesh["dp"], {"one_row": [Shard(0)]})
    alone = Weights(RAGGED | ALIGNED)
    optimizer = _lamb(model.parameters(), codec="fp32", skip_nonfinite=True)
    expected = _lamb(alone.parameters(), codec="fp32")

    assign_grads(model, 0)
    assign_grads(alone, 0)
    # Sequence parallelism leaves such a sum to the optimizer.
    model.small.grad = DTensor.from_local(alone.small.grad / 2, mesh["tp"], [Partial()])
    for order in (1, 2, math.inf):
        exact = nn.utils.get_total_norm([p.grad.double() for p in alone.parameters()], order)
        torch.testing.assert_close(optimizer.grad_norm(order), exact.float(), rtol=1e-4, atol=0)
    optimizer.step()
    expected.step()
    torch.testing.assert_close(whole(model), whole(alone), rtol=0, atol=1e-6)

    before = whole(model)
    for culprit in range(4):
        assign_grads(model, 1)
        if dist.get_rank() == culprit:
            model.odd.grad.to_local()[0, 0] = math.nan
        assert optimizer.grad_norm(math.inf).isnan()
        optimizer.step()
    assert optimizer.skipped_steps == 4
    assert_identical(whole(model), before)


def test_norms_and_skipping_cover_parameters_on_several_meshes_and_on_none(on_devices):
    on_devices(_on_several_meshes, 4)


def _ordinary_training():
    torch.manual_seed(0)
    batches, models = torch.randn(4, 2, 2, 8, 70).to(ranks.device()), [mlp(70, 131, 70)]
    models.append(copy.deepcopy(models[0]))
    optimizers = []
    for model in models:
        for part in (model[0], model):
            fsdp(part, mp_policy=MixedPrecisionPolicy(param_dtype=torch.bfloat16))
        optimizers.append(torch.optim.AdamW(model.parameters(), lr=1e-3, eps=0.01))
    for step, accumulated in enumerate(batches):
        if step == 2:
            shardq8.convert(optimizers[0], codec="fp32")
        for model, optimizer in zip(models, optimizers, strict=True):
            for batch in accumulated:
                model(batch[dist.get_rank()]).float().square().mean().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(*map(whole, models), rtol=0, atol=1e-6)
    assert len({shardq8.state_size(each).fp32 for each in optimizers}) == 1


def test_converting_midway_under_mixed_precision_follows_torch(on_devices):
    on_devices(_ordinary_training, 2)


def _stale_clip():
    model = fsdp(Weights(ALIGNED))
    optimizer = shardq8.AdamW8bit(model.parameters())
    model(0).backward()
    optimizer.clip_grad_norm_(1.0)
    model(1).backward()
    with pytest.warns(RuntimeWarning, match="were not clipped"):
        optimizer.step()


def test_accumulating_after_clipping_is_noticed(on_devices):
    on_devices(_stale_clip, 2)


def _swapped_in():
    model = shardq8.StableEmbedding(100, 64)
    optimizer = shardq8.AdamW8bit(model.parameters())
    optimizer.param_groups[0]["params"] = list(fsdp(model).parameters())
    model(torch.arange(100)).square().sum().backward()
    optimizer.step()
    assert optimizer.state[model.weight]["exp_avg"].shape == (50 * 64,)


def test_a_stable_embedding_keeps_fp32_state_when_its_parameters_are_swapped_for_shards(on_devices):
    on_devices(_swapped_in, 2)


def _refusals(folder):
    mesh = mesh_of((2,))
    for local, places, message in (
        (torch.ones(4, 4), [Partial()], "partial sum"),
        (torch.ones(4, 4).t(), [Shard(0)], "contiguous"),
        (torch.ones(4, 4).double(), [Shard(0)], "float64"),
    ):
        param = nn.Parameter(DTensor.from_local(local, mesh, places))
        param.grad = DTensor.from_local(torch.ones_like(local), mesh, places)
        with pytest.raises((TypeError, ValueError), match=message):
            shardq8.AdamW8bit([param]).step()

    model = fsdp(Weights(ALIGNED))
    optimizer = shardq8.AdamW8bit(model.parameters())
    train(model, optimizer, 1)
    with pytest.raises(TypeError, match="torch.distributed.checkpoint"):
        shardq8.save(folder / "a.ckpt", model, optimizer)

    # A run of the whole parameter must never be taken for one of the shard.
    model = Weights(ALIGNED)
    _, optimizer = shardq8.shard(model, shardq8.AdamW8bit(model.parameters()))
    optimizer.param_groups[0]["params"] = [placed(model, mesh, {"wide": [Shard(0)]}).wide]
    model.wide.grad = DTensor.from_local(slope(model.wide, 0), mesh).redistribute(mesh, [Shard(0)])
    with pytest.raises(TypeError, match="sharded already"):
        optimizer.step()


def test_what_cannot_work_is_refused(on_devices, tmp_path):
    on_devices(_refusals, 2, tmp_path)
