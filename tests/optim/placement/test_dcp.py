import copy
import json
import math

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.nn.parallel import DistributedDataParallel

import shardq8
from shardq8.codecs import CODECS
from shardq8.optim.state.param_state import stored_in
from shardq8.rules.adam import Adam
from tests import ranks
from tests.models import assert_identical
from tests.optim.placement.common import (
    ALIGNED,
    BOTH,
    FEW,
    FULL,
    RULES,
    Weights,
    assign_grads,
    dcp_load,
    dcp_state,
    fsdp,
    joined,
    mesh_of,
    placed,
    train,
    whole,
)

pytestmark = pytest.mark.keeps_ranks


def _moments(model, optimizer):
    """Decodes each rank's live state by itself, and joins the shards."""
    found = {}
    for name, param in model.named_parameters():
        state, rule = stored_in(optimizer.state[param]), Adam()
        codec = CODECS["fp32" if "exp_avg" in state else optimizer.defaults["codec"]]
        found[name] = []
        for flat in codec.decode(rule, state):
            values = torch.empty_like(param)
            local = values.to_local() if isinstance(values, DTensor) else values
            local.copy_(flat.view(local.shape))
            found[name].append(joined(values))
    return found


def _same_ranks(shape, folder):
    every_rule = shape == (3,) and ranks.device().type == "cpu"  # the form is the same on a GPU
    cases = [(name, torch.float32, {}) for name in (RULES if every_rule else ["adamw"])]
    cases += [
        ("adamw", torch.float32, {"codec": "dynamic"}),
        ("adamw", torch.float32, {"codec": "lattice4"}),
        ("adamw", torch.bfloat16, {"master_weights": True}),
    ]
    for index, (name, dtype, options) in enumerate(cases):
        shapes = BOTH if name == "adamw" else FEW
        first, second = (fsdp(Weights(shapes, dtype), shape) for _ in range(2))
        unbroken = RULES[name](first.parameters(), lr=0.01, **options)
        resumed = RULES[name](second.parameters(), lr=0.5, **options)
        train(first, unbroken, 2)
        dcp.save(dcp_state(first, unbroken), checkpoint_id=folder / str(index))
        assert not dcp_load(second, resumed, folder / str(index))
        train(first, unbroken, 1, first=2)
        train(second, resumed, 1, first=2)
        assert_identical(whole(second), whole(first), name)
        assert_identical(list(resumed.state.values()), list(unbroken.state.values()), name)


@pytest.mark.parametrize("shape", [(3,), (2, 2)], ids=str)
def test_the_same_ranks_resume_bit_for_bit(on_devices, shape, tmp_path):
    on_devices(_same_ranks, math.prod(shape), shape, tmp_path)


def _laid_out(shapes, layout):
    model = Weights(shapes)
    if layout == "fsdp":
        return fsdp(model)
    mesh = mesh_of((2, 2), ("dp", "tp"))
    places = {name: [Replicate()] for name in shapes}
    places |= {"odd": [Shard(1)], "conv": [Shard(1)], "narrow": [Shard(0)], "wide": [Shard(1)]}
    return fully_shard(placed(model, mesh["tp"], places), mesh=mesh["dp"])


def _steps(model, optimizer, steps):
    for step in steps:
        assign_grads(model, step)
        optimizer.step()
        optimizer.zero_grad()


def _one_leg(shapes, layout, codec, folder, resumes):
    model = _laid_out(shapes, layout)
    optimizer = shardq8.AdamW8bit(model.parameters(), lr=0.01, codec=codec)
    if resumes:
        lines = dcp_load(model, optimizer, folder)
    else:
        _steps(model, optimizer, range(3))
        lines = []
        group = dist.new_group(backend="gloo")
        state = dcp_state(model, optimizer)
        dcp.async_save(state, checkpoint_id=folder, process_group=group).result()
    moments, before = _moments(model, optimizer), whole(model)
    _steps(model, optimizer, range(3, 5))
    return {"lines": lines, "moments": moments, "before": before, "after": whole(model)}


@pytest.mark.parametrize(("saving", "loading"), [(2, 3), (4, 1)])
def test_other_ranks_resume_exactly_where_shards_end_on_block_edges(
    on_devices, saving, loading, tmp_path
):
    saved = on_devices(_one_leg, saving, ALIGNED, "fsdp", "lattice", tmp_path, False)
    for loaded in on_devices(_one_leg, loading, ALIGNED, "fsdp", "lattice", tmp_path, True):
        assert_identical(loaded, saved[0])


@pytest.mark.parametrize(
    ("saving", "loading", "codec"),
    [
        ((2, "fsdp"), (3, "fsdp"), "lattice"),
        ((3, "fsdp"), (1, "fsdp"), "dynamic"),
        ((1, "fsdp"), (2, "fsdp"), "lattice"),
        ((4, "2d"), (3, "fsdp"), "lattice"),
        ((2, "fsdp"), (4, "2d"), "lattice"),
    ],
    ids=str,
)
def test_other_ranks_reencode_once_and_say_so_once(on_devices, saving, loading, codec, tmp_path):
    saved = on_devices(_one_leg, saving[0], BOTH, saving[1], codec, tmp_path, False)[0]
    loaded = on_devices(_one_leg, loading[0], BOTH, loading[1], codec, tmp_path, True)
    (line,) = (line for each in loaded for line in each["lines"])
    assert f"from other shards to {codec}" in line
    for name in BOTH:
        for new, old in zip(loaded[0]["moments"][name], saved["moments"][name], strict=True):
            assert (new - old).norm() < 0.03 * old.norm(), name
            if name in ("wide", "narrow", "small"):
                assert torch.equal(new, old), name
        moved = (saved["after"][name] - saved["before"][name]).norm()
        assert (loaded[0]["after"][name] - saved["after"][name]).norm() < 0.05 * moved, name


def _asked_before_training(wrap):
    for name in RULES:
        shapes = BOTH if name == "adamw" else FEW
        models = [fsdp(Weights(shapes)) if wrap else Weights(shapes) for _ in range(2)]
        asked, left_alone = (RULES[name](model.parameters(), lr=0.01) for model in models)
        entries = get_optimizer_state_dict(models[0], asked)["state"]
        assert [int(entry["step"]) for entry in entries.values()] == [0] * len(shapes)
        assert_identical(*map(whole, models))
        train(models[0], asked, 2)
        train(models[1], left_alone, 2)
        assert_identical(*map(whole, models), name)


@pytest.mark.parametrize("wrap", [False, True], ids=["plain", "fsdp"])
def test_asking_for_state_before_training_changes_nothing(on_devices, wrap):
    on_devices(_asked_before_training, 2 if wrap else 1, wrap)


def test_a_real_step_on_zero_gradients_at_lr_0_counts():
    param = torch.nn.Parameter(torch.ones(5000))
    param.grad = torch.zeros(5000)
    optimizer = shardq8.AdamW8bit([param], lr=0.0)
    optimizer.step()
    assert optimizer.state[param]["step"] == 1


def _under_ddp(folder):
    first, second = (DistributedDataParallel(Weights(BOTH)) for _ in range(2))
    unbroken, resumed = (shardq8.AdamW8bit(each.parameters()) for each in (first, second))
    train(first, unbroken, 3)
    dcp.save(dcp_state(first, unbroken), checkpoint_id=folder)
    dcp_load(second, resumed, folder)
    train(first, unbroken, 2, first=3)
    train(second, resumed, 2, first=3)
    assert_identical(whole(second), whole(first))

    # DCP would keep one rank's part of this state.
    model = Weights(BOTH)
    model, optimizer = shardq8.shard(model, shardq8.AdamW8bit(model.parameters()))
    with pytest.raises(RuntimeError, match="shardq8.save"):
        get_state_dict(model, optimizer)


def test_replicas_resume_and_our_own_stages_refuse(on_devices, tmp_path):
    on_devices(_under_ddp, 2, tmp_path)


def _gathered():
    model = fsdp(Weights(BOTH))
    optimizer = shardq8.AdamW8bit(model.parameters(), lr=0.01)
    train(model, optimizer, 3)
    state, moments = copy.deepcopy(dcp_state(model, optimizer, FULL)), _moments(model, optimizer)
    train(model, optimizer, 2, first=3)
    for broadcast in (False, True):
        again = fsdp(Weights(BOTH))
        resumed = shardq8.AdamW8bit(again.parameters())
        options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=broadcast)
        given = copy.deepcopy(state)
        if broadcast and dist.get_rank():
            given = {"model": {}, "optim": {}}
        set_model_state_dict(again, given["model"], options=options)
        set_optimizer_state_dict(again, resumed, given["optim"], options=options)
        train(again, resumed, 2, first=3)
        assert_identical(whole(again), whole(model))
    with pytest.raises(NotImplementedError, match="Flattening"):
        dcp_state(model, optimizer, StateDictOptions(flatten_optimizer_state_dict=True))
    return state["optim"], moments


@pytest.fixture(scope="module")
def gathered():
    return ranks.run(_gathered, 3, timeout=30)[0]


def test_gathered_state_resumes_on_the_ranks_and_loads_in_one_process(gathered):
    state, moments = gathered
    model = Weights(BOTH)
    optimizer = shardq8.AdamW8bit(model.parameters(), codec="fp32")
    optimizer.load_state_dict(state)
    assert_identical(_moments(model, optimizer), moments)
    train(model, optimizer, 1, first=3)
    assert optimizer.state[model.odd]["step"] == 4


@pytest.mark.parametrize(
    "damage",
    [
        lambda record: record["cuts"][0].append(999),
        lambda record: record["cuts"][0].append(1.5),
        lambda record: record["cuts"].pop(),
        lambda record: record["more"]["exp_avg_scales"].append(1.0),
        lambda record: record.pop("more"),
    ],
)
def test_a_damaged_record_of_the_shards_is_refused(gathered, damage):
    state = copy.deepcopy(gathered[0])
    name, record = state["state"]["odd"]["codec"].split(" ", 1)
    record = json.loads(record)
    damage(record)
    state["state"]["odd"]["codec"] = f"{name} {json.dumps(record)}"
    with pytest.raises(shardq8.CheckpointError, match="record of its shards"):
        shardq8.AdamW8bit(Weights(BOTH).parameters()).load_state_dict(state)
