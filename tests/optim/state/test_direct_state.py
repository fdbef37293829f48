"""Code that uses `optimizer.state` as torch's gets torch's effect, or is sent to `moments`."""

import copy

import pytest
import torch
from torch import nn

import shardq8
from shardq8 import AdamW8bit, cli
from tests import ranks
from tests.models import assert_identical
from tests.optim.common import (
    clones,
    next_update_error,
    parameters,
    params_of,
    snapshot,
    through_a_file,
    train,
)


def _guarded_reset(state, param):
    for name in ("exp_avg", "exp_avg_sq"):
        if name in state and name in state.keys():  # noqa: SIM118
            state[name].zero_()


def _rows(state, param):
    state.get("exp_avg")[[2, 5]] = 0


def _scale_by_name(state, param):
    for name in state:
        if name == "exp_avg":
            state.setdefault(name, None).mul_(-3)


def _loop_over_items(state, param):
    for name, values in state.items():
        if name in ("exp_avg", "exp_avg_sq"):
            values.zero_()


def _assign_one(state, param):
    state["exp_avg"] = torch.zeros_like(param)


def _assign_all(state, param):
    state.update(step=torch.tensor(50.0), exp_avg=-torch.ones_like(param))
    state["exp_avg_sq"] = torch.full_like(param, 9.0)


def _zero_everything(state, param):
    for values in state.values():
        values.zero_()


def _prune(state, param):
    keep = torch.arange(param.numel()) % 10 == 0
    for values in state.values():
        if values.numel() == param.numel():
            values.mul_(keep.view(values.shape))


NEED_FP32 = [_guarded_reset, _rows, _scale_by_name, _loop_over_items]


@pytest.mark.parametrize("codec", ["lattice", "dynamic", "fp32"])
@pytest.mark.parametrize("edit", [*NEED_FP32, _assign_one, _assign_all, _zero_everything, _prune])
def test_an_edit_has_torchs_effect_or_raises(edit, codec):
    original, theirs = (
        train(AdamW8bit(parameters(), codec=codec)),
        train(torch.optim.AdamW(parameters())),
    )
    for param in params_of(theirs):
        edit(theirs.state[param], param)
    for ours in (copy.deepcopy(original), original):
        if edit in NEED_FP32 and codec != "fp32":
            with pytest.raises(RuntimeError, match="'exp_avg.*shardq8.moments"):
                edit(ours.state[params_of(ours)[0]], params_of(ours)[0])
            continue
        for param in params_of(ours):
            edit(ours.state[param], param)
        resumed = AdamW8bit(clones(ours), codec=codec)
        resumed.load_state_dict(through_a_file(ours.state_dict()))
        error = next_update_error(ours, copy.deepcopy(theirs))
        assert error < (1e-4 if codec == "fp32" else 0.04)
        assert_identical(snapshot(train(resumed, 1, first=100)), snapshot(ours))


def test_codes_in_which_0_is_not_zero_refuse_other_edits():
    optimizer = train(AdamW8bit(params := parameters(), codec="dynamic"))
    before, codes = snapshot(optimizer), optimizer.state[params[0]]["exp_avg_codes"]
    for edit in (
        lambda: codes.view(64, 128).__setitem__(3, 0),
        lambda: codes.data.masked_fill_(codes > 9, 0),
        lambda: torch._foreach_zero_([codes]),
    ):
        with pytest.raises(RuntimeError, match="8-bit codes.*shardq8.moments"):
            edit()
    assert codes.float().mul_(2).sum() == 2 * before["state"][0]["exp_avg_codes"].sum()
    assert_identical(snapshot(optimizer), before)


def test_a_parameter_grows_with_its_state_as_in_gaussian_splatting():
    pair = [train(cls(parameters([(40, 3)]))) for cls in (AdamW8bit, torch.optim.AdamW)]
    for optimizer in pair:
        params = optimizer.param_groups[0]["params"]
        state = optimizer.state.pop(params[0])
        for name in ("exp_avg", "exp_avg_sq"):
            state[name] = state[name].repeat(50, 1)
        params[0] = nn.Parameter(params[0].detach().repeat(50, 1))
        optimizer.state[params[0]] = state
    assert next_update_error(*pair) < 0.02
    assert shardq8.state_size(pair[0]).codes == 2 * 6000


def test_keys_of_other_code_are_kept_counted_and_saved(tmp_path):
    def build(cls=AdamW8bit):
        module = nn.ParameterList(parameters())
        return module, cls(module.parameters())

    module, optimizer = build()
    others = [{"slow": param.detach().clone(), "name": "text", "count": 1} for param in module]
    for param, own in zip(module, others, strict=True):
        optimizer.state[param].update(own)
    held = train(optimizer, 1).state[module[0]]
    plain = shardq8.state_size(train(build()[1])).bytes
    assert shardq8.state_size(optimizer).bytes == plain + sum(p.nbytes for p in module)
    optimizer.param_groups[0]["codec"] = "dynamic"
    assert train(optimizer, 1).state[module[0]] is held

    shardq8.save(tmp_path / "a", module, optimizer)
    for form in ("sharded", "torch"):
        cli.main(["convert", str(tmp_path / "a"), str(tmp_path / form), "--to", form])
    for name, cls in [("a", AdamW8bit), ("sharded", AdamW8bit), ("torch", AdamW8bit)]:
        module, resumed = build(cls)
        shardq8.load(tmp_path / name, module, resumed)
        train(resumed)
        for param, own in zip(module, others, strict=True):
            keys = own.keys() - {"name"} if name == "torch" else own  # there it names the parameter
            assert_identical({k: resumed.state[param][k] for k in keys}, {k: own[k] for k in keys})


def test_a_copy_of_the_dict_can_be_saved_and_put_back():
    optimizer, unbroken = (train(AdamW8bit(parameters(), codec="dynamic")) for _ in range(2))
    for param, state in optimizer.state.items():
        optimizer.state[param] = copy.deepcopy({key: state[key] for key in state})
    assert_identical(snapshot(train(optimizer)), snapshot(train(unbroken)))


def test_moments_that_were_set_before_the_first_step_are_converted():
    pair = [torch.optim.AdamW(parameters()) for _ in range(2)]
    for optimizer in pair:
        for param in params_of(optimizer):
            moments = {"exp_avg": torch.zeros_like(param), "exp_avg_sq": torch.ones_like(param)}
            optimizer.state[param].update(step=torch.tensor(0.0), **moments)
    assert next_update_error(shardq8.convert(pair[0]), pair[1]) < 0.01


PICKS = {
    "shape": lambda values, param: values.shape == param.shape,
    "shape, reversed": lambda values, param: param.size() == values.size(),
    "not another shape": lambda values, param: not values.shape != param.shape,  # noqa: SIM202
    "floats": lambda values, _: values.is_floating_point(),
    "torch's floats": lambda values, _: torch.is_floating_point(values) and values.dim(),
}


@pytest.mark.parametrize("codec", ["lattice", "lattice4", "dynamic"])
@pytest.mark.parametrize("picks", PICKS)
def test_a_loop_that_picks_moments_by_shape_or_as_floats_is_sent_to_moments(codec, picks):
    optimizer = train(AdamW8bit(parameters([(64, 128), (67, 71), (5000, 1)]), codec=codec))
    for param, state in optimizer.state.items():
        with pytest.raises(RuntimeError, match="shardq8.moments"):
            [values for values in state.values() if PICKS[picks](values, param)]
        assert all(values.shape == values.clone().shape for values in state.values())


def _picks_parts(codec):
    layer = nn.Linear(128, 64, bias=False)
    model, optimizer = shardq8.shard(layer, AdamW8bit(layer.parameters(), codec=codec))
    model(torch.ones(128)).sum().backward()
    optimizer.step()
    with pytest.raises(RuntimeError, match="shardq8.moments"):
        [each for each in optimizer.state[layer.weight].values() if each.shape == (64, 128)]


def test_so_is_a_loop_over_sharded_fp32_state():
    ranks.run(_picks_parts, 2, "fp32")
