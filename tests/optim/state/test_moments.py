"""`moments` reads and changes state as a user does in torch's `optimizer.state`."""

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.distributed.fsdp import fully_shard

import shardq8
from shardq8 import AdamW8bit
from tests import models, ranks
from tests.kernels.cases import ELEMENTWISE, RULES
from tests.models import Awkward, assert_identical, without_names
from tests.optim.common import (
    next_update_error,
    oracle,
    ours,
    parameters,
    params_of,
    snapshot,
    train,
)

each_codec = pytest.mark.parametrize("codec", ["lattice", "dynamic", "fp32", "lattice4"])


def reset_rows(optimizer, params):
    for param in params:
        with shardq8.moments(optimizer, param) as state:
            for values in state.values():
                if torch.is_tensor(values) and values.dim() > 1 and values.numel():
                    values[[2, 5]] = 0


@pytest.mark.parametrize(
    ("rule", "codec"), [(rule, codec) for rule in ELEMENTWISE for codec in RULES[rule].codecs]
)
def test_it_shows_torchs_state_and_an_edit_has_torchs_effect(rule, codec):
    pair = train(ours(rule, codec=codec), 7), train(oracle(rule), 7)
    limit = {"fp32": 1e-3, "lattice4": 0.24}.get(codec, 0.15)
    for param, other in zip(*map(params_of, pair), strict=True):
        with shardq8.moments(pair[0], param) as state:
            assert state.pop("step") == 7
            for name, values in state.items():
                expected = pair[1].state[other][name]
                assert (values.dtype, values.shape) == (torch.float32, param.shape)
                assert (values - expected).norm() <= limit * expected.norm()
            state["step"] = 7
    for optimizer in pair:
        reset_rows(optimizer, params_of(optimizer))
    with shardq8.moments(pair[0], params_of(pair[0])[1]) as state:
        assert all(not values[[2, 5]].any() for values in state.values() if values.dim())
    assert next_update_error(*pair) < limit


@settings(derandomize=True, max_examples=25, deadline=None)
@given(
    st.sampled_from([("lattice", 128), ("dynamic", 256), ("lattice4", 32)]),
    st.sets(st.integers(0, 67 * 71 - 1), max_size=4),
)
def test_blocks_that_were_not_changed_keep_their_bits(form, edited):
    (codec, block), (param,) = form, parameters([(67, 71)])
    optimizer = train(AdamW8bit([param], codec=codec))
    before = snapshot(optimizer)["state"][0]
    with shardq8.moments(optimizer, param) as state:
        state["exp_avg"].view(-1)[list(edited)] = 0
    after = snapshot(optimizer)["state"][0]
    for name in (name for name in before if name.endswith(("_codes", "_scales"))):
        changed = (before[name] != after[name]).nonzero().flatten()
        blocks = changed // block if name.endswith("codes") else changed
        assert set(blocks.tolist()) <= {index // block for index in edited}
    exported = shardq8.export_state_dict(optimizer.state_dict())["state"][0]["exp_avg"]
    assert not exported.view(-1)[list(edited)].any()


@each_codec
def test_a_full_reset_starts_afresh(codec):
    used = train(AdamW8bit(parameters(), codec=codec))
    fresh = AdamW8bit([nn.Parameter(p.detach().clone()) for p in params_of(used)], codec=codec)
    for param in params_of(used):
        with shardq8.moments(used, param) as state:
            state.update(step=0, exp_avg=torch.zeros_like(param, dtype=torch.float64))
            state["exp_avg_sq"].zero_()
    assert_identical(snapshot(train(used)), snapshot(train(fresh)))


def test_before_the_first_step_it_shows_zeros_and_keeps_only_a_change():
    optimizer = AdamW8bit(params := parameters())
    with shardq8.moments(optimizer, params[0]) as state:
        assert not any(values.any() for values in state.values())
    assert not optimizer.state
    with shardq8.moments(optimizer, params[0]) as state:
        state["exp_avg_sq"] += 4
    with shardq8.moments(optimizer, params[0]) as state:
        assert state["exp_avg_sq"].unique().tolist() == [4]


def test_a_first_moment_without_a_second_spares_its_neighbours():
    pair = [train(AdamW8bit(parameters())) for _ in range(2)]
    with shardq8.moments(pair[0], params_of(pair[0])[0]) as state:
        state["exp_avg_sq"][:, 0] = 0
    actual, expected = (params_of(train(each, first=3))[0][:, 1:] for each in pair)
    torch.testing.assert_close(actual, expected, rtol=0, atol=2e-4)


@pytest.mark.parametrize(
    ("edit", "error", "message"),
    [
        (lambda state: 1 / 0, ZeroDivisionError, "zero"),
        (lambda state: state.pop("exp_avg_sq"), ValueError, "now holds"),
        (lambda state: state.update(mine=1), ValueError, "Keys of your own"),
        (lambda state: state.update(exp_avg_sq=0), ValueError, r"shape \[64, 128\]"),
        (lambda state: state["exp_avg_sq"].neg_(), ValueError, "not be negative"),
        (lambda state: state.update(step=-1), ValueError, "whole number"),
    ],
)
def test_a_bad_edit_changes_nothing(edit, error, message):
    optimizer = train(AdamW8bit(parameters()))
    before = snapshot(optimizer)
    with (
        pytest.raises(error, match=message),
        shardq8.moments(optimizer, params_of(optimizer)[0]) as state,
    ):
        state["exp_avg"].zero_(), edit(state)
    assert_identical(snapshot(optimizer), before)


def test_a_stranger_is_refused():
    with (
        pytest.raises(ValueError, match="does not step"),
        shardq8.moments(ours("adam"), torch.ones(3)),
    ):
        pass


def _shown(optimizer, params):
    states = []
    for param in params:
        with shardq8.moments(optimizer, param) as state:
            states.append(state)
    return states


def _sharded(stage, path):
    for codec in ("lattice", "dynamic", "lattice4"):
        module, alone = Awkward(), Awkward()
        alone.load_state_dict(module.state_dict())
        model, optimizer = shardq8.shard(module, AdamW8bit(module.parameters(), codec=codec), stage)
        expected = AdamW8bit(alone.parameters(), codec=codec)
        for step in range(3):
            for each, stepper in ((model, optimizer), (alone, expected)):
                each(step).backward()
                stepper.step()
                stepper.zero_grad()
                reset_rows(stepper, each.parameters())
        assert_identical(
            _shown(optimizer, module.parameters()), _shown(expected, alone.parameters())
        )
        shardq8.save(path, model, optimizer)
        saved = torch.load(path, "cpu")["optimizer_states"][0]
        assert_identical(without_names(saved), without_names(expected.state_dict()))

    part = optimizer.state[module.small]["exp_avg"]
    for use in (torch.Tensor.norm, lambda part: part[2], lambda part: part.cpu().mul_(2)):
        with pytest.raises(RuntimeError, match="only a flat part.*shardq8.moments"):
            use(part)
    part.zero_()
    optimizer.state[module.huge]["exp_avg"] = torch.zeros_like(module.huge)
    for state in _shown(optimizer, [module.small, module.huge]):
        assert (state["exp_avg"].any(), state["exp_avg_sq"].any()) == (False, True)


@pytest.mark.parametrize("stage", [1, 2])
def test_sharded_state_is_shown_and_changed_as_in_one_process(on_devices, stage, tmp_path):
    on_devices(_sharded, 2, stage, tmp_path / "ckpt")


def _under_fsdp2():
    if ranks.device().type == "cuda":
        torch.cuda.set_device(ranks.device())
    module, alone = models.mlp(64, 71, 5), models.mlp(64, 71, 5)
    alone.load_state_dict(module.state_dict())
    mesh = dist.device_mesh.init_device_mesh(ranks.device().type, (2,))
    fully_shard(module, mesh=mesh)
    batch = torch.randn(4, 64).to(ranks.device())
    pair = AdamW8bit(module.parameters(), codec="fp32"), torch.optim.AdamW(alone.parameters())
    for each, optimizer in zip((module, alone), pair, strict=True):
        for _ in range(3):
            each(batch).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            reset_rows(optimizer, [each[0].weight])
    torch.testing.assert_close(
        [p.full_tensor() for p in module.parameters()], [*alone.parameters()]
    )


def test_under_fsdp2_it_gives_whole_tensors(on_devices):
    on_devices(_under_fsdp2, 2)
