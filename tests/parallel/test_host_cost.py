"""What a step asks of a GPU at real sizes: counts, and never times."""

import functools
import math

import pytest
import torch

from benchmarks import host_cost, prediction
from tests import ranks
from tests.pretend_gpu.timeline import Hardware

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the GPUs here are real")
MIB = 1 << 20


@functools.cache
def costs(model, size, contenders=("stage 2",), **options):
    return ranks.run_hollow(
        functools.partial(host_cost.costs, **options), size, model, contenders, 1
    )


def _bytes(model, layers=slice(None)):
    shapes, dtype = host_cost.MODELS[model]
    return sum(math.prod(shape) for layer in shapes[layers] for shape in layer) * dtype.itemsize


def test_a_step_of_llama_7b_takes_few_calls_and_never_waits():
    ddp, first, second = costs("llama-7b", 8, ("DDP", "stage 1", "stage 2")).values()
    assert second.collectives <= 140
    for cost in (first, second):
        assert 1 <= cost.tables <= 2
        assert cost.waits == 0
        assert cost.launches["clip"] < 2 * ddp.launches["clip"] < 30, "none for each tensor"
    assert sum(second.exposed) <= _bytes("llama-7b", slice(1)) + MIB, "the embedding and the norms"
    assert 1 <= sum(second.scattered) / _bytes("llama-7b") < 1.001
    assert 2 * max(second.scattered) < 0.1 * _bytes("llama-7b"), "two are in flight"


def test_a_small_model_overlaps_and_its_launches_do_not_grow_with_the_ranks():
    few, many = (costs("resnet50", size)["stage 2"] for size in (8, 512))
    assert few.launches["backward"] == many.launches["backward"]
    assert few.waits == many.waits == 0
    assert sum(few.exposed) <= _bytes("resnet50") / 4


def test_bucket_cap_mb_bounds_every_collective():
    scattered = costs("gpt2", 8, bucket_cap_mb=10)["stage 2"].scattered
    assert 9 * MIB < max(scattered) <= 12.5 * MIB


@pytest.mark.parametrize(("model", "most_launches"), [("llama-7b", 240), ("resnet50", 120)])
def test_compression_takes_few_more_calls(model, most_launches):
    plain, compressed = costs(model, 8)["stage 2"], costs(model, 8, compress=True)["stage 2"]
    assert compressed.collectives <= 2 * plain.collectives
    assert compressed.tables <= 2 * plain.tables
    assert sum(compressed.launches.values()) <= most_launches
    assert compressed.waits == 0


def test_stepping_in_backward_never_waits():
    cost = costs("llama-7b", 8, step_in_backward=True, offload=True)["stage 2"]
    assert cost.waits == cost.launches["step"] == 0
    assert cost.collectives <= 140


@pytest.mark.parametrize(("size", "most_passes"), [(8, 0.2), (6, 4.6)])
def test_stage_2_seldom_copies_within_the_device(size, most_passes):
    """Packing, dividing and unpacking would take six passes. Six ranks cannot work in place."""
    blocks = host_cost.MODELS["llama-7b"][0][1:9]
    workload = prediction.Workload(blocks, torch.bfloat16, size, seconds=1)
    (step,) = prediction.predict("stage 2", workload, [Hardware()])
    assert 0 < step.own_bytes < most_passes * _bytes("llama-7b", slice(1, 9))
