"""State that moves between shards and another optimizer, other options or one process."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.tensor import distribute_tensor

import shardq8
from tests.models import assert_identical
from tests.optim.placement.common import (
    ALIGNED,
    BOTH,
    FULL,
    RAGGED,
    RULES,
    Weights,
    assign_grads,
    dcp_load,
    dcp_state,
    fsdp,
    train,
    whole,
)

pytestmark = pytest.mark.keeps_ranks


def _from_one_process():
    for make, shapes, codec in (
        (shardq8.AdamW8bit, ALIGNED, "lattice"),
        (torch.optim.AdamW, RAGGED, "fp32"),
    ):
        alone, model = Weights(shapes), fsdp(Weights(shapes))
        unbroken = make(alone.parameters(), lr=0.01)
        train(alone, unbroken, 3)
        with torch.no_grad():
            for shard, weight in zip(model.parameters(), alone.parameters(), strict=True):
                shard.copy_(distribute_tensor(weight.detach(), shard.device_mesh, shard.placements))
        resumed = shardq8.AdamW8bit(model.parameters(), codec=codec)
        resumed.load_state_dict(unbroken.state_dict())
        train(alone, unbroken, 2, first=3)
        train(model, resumed, 2, first=3)
        tolerance = 1e-6 if make is torch.optim.AdamW else 0
        torch.testing.assert_close(whole(model), whole(alone), rtol=0, atol=tolerance)

    state = unbroken.state_dict()
    state["state"][0] = {"step": 1, "state1": torch.zeros(RAGGED["odd"], dtype=torch.uint8)}
    with pytest.raises(shardq8.CheckpointError, match="needs codes, block-wise scales"):
        resumed.load_state_dict(state)


def test_shards_take_their_part_of_a_whole_state_dict(on_devices):
    on_devices(_from_one_process, 3)


def _from_torch(codec):
    model, expected = fsdp(Weights(ALIGNED)), fsdp(Weights(ALIGNED))
    plain, unbroken = (torch.optim.AdamW(each.parameters()) for each in (model, expected))
    train(model, plain, 2)
    full = get_optimizer_state_dict(model, plain, options=FULL)
    ours = shardq8.AdamW8bit(model.parameters(), codec=codec)
    with pytest.raises(shardq8.CheckpointError, match="blank.*shardq8.convert"):
        set_optimizer_state_dict(model, ours, full, options=FULL)
    with pytest.raises(TypeError, match="sharded already"):
        shardq8.shard(model, plain)

    train(model, shardq8.convert(plain, codec=codec), 1, first=2)
    train(expected, unbroken, 3)
    torch.testing.assert_close(whole(model), whole(expected), rtol=0, atol=1e-4)


@pytest.mark.parametrize("codec", ["lattice", "dynamic"])
def test_torchs_state_is_converted_or_refused_but_never_blanked(on_devices, codec):
    on_devices(_from_torch, 2, codec)


def _without_master_weights(folder):
    first, second = (fsdp(Weights(ALIGNED, torch.bfloat16)) for _ in range(2))
    saving = shardq8.AdamW8bit(first.parameters(), master_weights=True)
    train(first, saving, 2)
    dcp.save(dcp_state(first, saving), checkpoint_id=folder)
    resumed = shardq8.AdamW8bit(second.parameters())
    lines = dcp_load(second, resumed, folder)
    train(second, resumed, 1, first=2)
    assert resumed.state[second.wide]["step"] == 3
    return lines


def test_master_weights_that_dcp_passes_over_are_missed_aloud(on_devices, tmp_path):
    (line,) = on_devices(_without_master_weights, 2, tmp_path)[0]
    assert "master_weights=True" in line


def _partial_loads(folder, wrap):
    shapes = {"one_row": (1, 5000), "wide": (13, 512)}  # the first leaves a rank with nothing

    def build(make, **options):
        model = fsdp(Weights(shapes)) if wrap else Weights(shapes)
        return model, make(model.parameters(), **options)

    for name, options in (("AdamW", {}), ("RMSprop", {}), ("SGD", {"momentum": 0.9})):
        theirs = build(getattr(torch.optim, name), **options)
        train(*theirs, 2)
        dcp.save(dcp_state(*theirs), checkpoint_id=folder / name)
        for codec in ("lattice", "dynamic"):
            ours = build(getattr(shardq8, f"{name}8bit"), **options, codec=codec)
            with pytest.raises(shardq8.CheckpointError, match="blank.*shardq8.convert"):
                dcp_load(*ours, folder / name, allow_partial_load=True)

    # Our own state, which was saved before any step.
    first, second = (build(shardq8.SGD8bit, momentum=0.9) for _ in range(2))
    dcp.save(dcp_state(*first), checkpoint_id=folder / "untrained")
    assert not dcp_load(*second, folder / "untrained")

    # Our own state, of which one parameter has none yet.
    first, second = build(shardq8.AdamW8bit), build(shardq8.AdamW8bit)
    assign_grads(first[0], 0)
    first[0].wide.grad = None
    first[1].step()
    first[1].zero_grad()
    dcp.save(dcp_state(*first), checkpoint_id=folder / "ours")
    assert not dcp_load(*second, folder / "ours", allow_partial_load=True)
    train(*first, 2, first=1)
    train(*second, 2, first=1)
    assert_identical(whole(second[0]), whole(first[0]))


@pytest.mark.parametrize("wrap", [False, True], ids=["plain", "fsdp"])
def test_a_partial_load_never_passes_blank_moments_off_as_trained(on_devices, wrap, tmp_path):
    on_devices(_partial_loads, 2, tmp_path, wrap, timeout=60)


def _partial_fp32_loads(folder):
    for centered in (False, True):
        first, second = (fsdp(Weights(RAGGED)) for _ in range(2))
        theirs = torch.optim.RMSprop(first.parameters(), centered=centered)
        ours = shardq8.RMSprop8bit(second.parameters(), centered=centered, codec="fp32")
        train(first, theirs, 2)
        dcp.save(dcp_state(first, theirs), checkpoint_id=folder / str(centered))
        if centered:  # we keep its variance, which torch does not
            with pytest.raises(shardq8.CheckpointError, match="blank"):
                dcp_load(second, ours, folder / "True", allow_partial_load=True)
            continue
        assert not dcp_load(second, ours, folder / "False", allow_partial_load=True)
        train(first, theirs, 1, first=2)
        train(second, ours, 1, first=2)
        torch.testing.assert_close(whole(second), whole(first))


def test_fp32_shards_take_torchs_state_where_the_fields_are_the_same(on_devices, tmp_path):
    on_devices(_partial_fp32_loads, 2, tmp_path)


def _with_gradients_at_hand(folder):
    first, second = (fsdp(Weights(ALIGNED, torch.bfloat16)) for _ in range(2))
    unbroken = shardq8.SGD8bit(first.parameters(), momentum=0.9)
    train(first, unbroken, 2)
    dcp.save(dcp_state(first, unbroken), checkpoint_id=folder)
    train(second, shardq8.SGD8bit(second.parameters()), 1)  # as a trial of the memory does
    resumed = shardq8.SGD8bit(second.parameters(), momentum=0.9)
    assign_grads(second, 0)
    assert not dcp_load(second, resumed, folder)
    resumed.zero_grad()
    train(first, unbroken, 2, first=2)
    train(second, resumed, 2, first=2)
    assert_identical(whole(second), whole(first))


def test_state_is_loaded_although_gradients_exist(on_devices, tmp_path):
    on_devices(_with_gradients_at_hand, 2, tmp_path)


def _back_to_torch():
    for name in ("adamw", "rmsprop"):
        first, second = (fsdp(Weights(BOTH)) for _ in range(2))
        ours = RULES[name](first.parameters(), lr=0.01)
        train(first, ours, 3)
        second.load_state_dict(first.state_dict())
        plain = (torch.optim.AdamW if name == "adamw" else torch.optim.RMSprop)(second.parameters())
        plain.load_state_dict(shardq8.export_state_dict(ours.state_dict()))
        train(first, ours, 1, first=3)  # its update comes from the decoded state, unrounded
        train(second, plain, 1, first=3)
        torch.testing.assert_close(whole(second), whole(first), rtol=0, atol=1e-5)


def test_shards_export_to_torch(on_devices):
    on_devices(_back_to_torch, 3)
