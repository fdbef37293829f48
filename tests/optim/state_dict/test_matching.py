"""State reaches its own parameter, under any name and through any loader, or is refused."""

import random
import warnings
from collections import OrderedDict

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint import state_dict as dcp_state
from torch.nn.utils import parametrizations, parametrize, prune

import shardq8
from shardq8 import AdamW8bit, CheckpointError
from tests import ranks
from tests.models import assert_identical
from tests.optim import common
from tests.optim.common import clones, parameters, snapshot, through_a_file, train


def _named(names, cls=AdamW8bit):
    return cls(list(zip(names, parameters([(8,)] * len(names)), strict=True)))


def _moments(optimizer, params=None):
    return [optimizer.state[param]["exp_avg"] for param in params or common.params_of(optimizer)]


def _norms(order="abc"):
    """All parameters have one shape, so nothing but a name can tell them apart."""
    model = nn.Sequential(OrderedDict((name, nn.LayerNorm(8)) for name in order))
    return model, [param for name in "abc" for param in model.get_submodule(name).parameters()]


CHANGES = [
    lambda layer: layer,
    lambda layer: prune.identity(layer, "weight"),
    lambda layer: parametrize.register_parametrization(layer, "weight", nn.Identity()),
    checkpoint_wrapper,
    lambda layer: torch.compile(layer, backend="eager"),
    nn.DataParallel,
]


def _disguise(model, rng):
    for name, layer in model.named_children():
        model.register_module(name, rng.choice(CHANGES)(layer))
    return rng.choice([*CHANGES[3:], nn.Sequential, CHANGES[0]])(model)


@pytest.mark.parametrize("saver", [AdamW8bit, torch.optim.AdamW])
def test_state_finds_its_parameter_under_wrappers_and_reparametrizations(saver, caplog):
    for seed in range(60):
        rng = random.Random(seed)
        (old, old_params), (new, new_params) = _norms(), _norms(rng.sample("abc", 3))
        source = train(saver(_disguise(old, rng).named_parameters()), 1)
        target = AdamW8bit(_disguise(new, rng).named_parameters())
        target.load_state_dict(source.state_dict())
        assert_identical(_moments(target, new_params), _moments(source, old_params))
    assert not caplog.records


def test_a_model_that_was_pruned_after_it_was_sharded_resumes(tmp_path):
    (old, old_params), (new, new_params) = _norms(), _norms()
    wrapped, source = shardq8.shard(old, torch.optim.AdamW(old.parameters()))
    train(source)
    for model in (old, new):
        prune.identity(model.b, "weight")  # which now follows the bias
    shardq8.save(tmp_path / "pruned", wrapped, source)
    wrapped, target = shardq8.shard(new, torch.optim.AdamW(new.parameters()))
    shardq8.load(tmp_path / "pruned", wrapped, target)
    assert_identical(_moments(target, new_params), _moments(source, old_params))


def test_the_older_weight_norm_resumes_as_the_newer():
    with warnings.catch_warnings(action="ignore"):
        old = nn.utils.weight_norm(nn.Linear(1, 8))
    new = parametrizations.weight_norm(nn.Linear(1, 8))
    source = train(AdamW8bit(old.named_parameters()))
    target = AdamW8bit(list(new.named_parameters())[::-1])
    target.load_state_dict(source.state_dict())
    assert_identical(_moments(target)[::-1], _moments(source))


@pytest.mark.parametrize(
    ("old", "new", "sources", "warns"),
    [
        ("a b out", "b a head", [1, 0, 2], True),
        ("a b c", "x y z", [0, 1, 2], True),
        ("module.w module.module.w", "module.w w", [1, 0], False),
        ("w w_orig", "w_orig w", [1, 0], False),
    ],
)
def test_renamed_parameters(old, new, sources, warns, caplog):
    source, target = train(_named(old.split())), _named(new.split())
    target.load_state_dict(source.state_dict())
    assert_identical(_moments(target), [_moments(source)[at] for at in sources])
    assert ("by position" in caplog.text) == warns


@pytest.mark.parametrize(
    ("old", "new", "meant"),
    [("0 1 2", "0 2 3", "0 2 3"), ("a b c", "x a b", "a b x"), ("a b c d", "b a x y", "a b y x")],
)
def test_a_doubtful_rename_is_refused_and_the_advice_works(old, new, meant):
    source, target = train(_named(old.split())), _named(new.split())
    with pytest.raises(CheckpointError, match="register_load_state_dict_pre_hook"):
        target.load_state_dict(source.state_dict())
    assert not target.state

    def rename(optimizer, saved):
        for entry, name in zip(saved["state"].values(), meant.split(), strict=True):
            entry["name"] = name

    target.register_load_state_dict_pre_hook(rename)
    target.load_state_dict(source.state_dict())
    expected = dict(zip(meant.split(), _moments(source), strict=True))
    assert_identical(_moments(target), [expected[name] for name in new.split()])


def test_a_hook_that_moves_entries_as_in_torchs_docs_is_obeyed():
    source, target = train(_named("ab")), _named("ab")
    state = source.state_dict()["state"]
    target.load_state_dict({**target.state_dict(), "state": {0: state[1], 1: state[0]}})
    assert_identical(_moments(target), _moments(source)[::-1])


def test_sharding_moves_no_state_where_the_users_names_are_other_parameters():
    model, params = _norms()
    names = [name for name, _ in model.named_parameters()]
    optimizer = train(torch.optim.AdamW(list(zip(names[::-1], params, strict=True))))
    expected = _moments(optimizer)
    shardq8.shard(model, optimizer)
    assert_identical(_moments(optimizer), expected)


def test_torchs_state_dict_helpers_keep_their_own_matching():
    (old, old_params), (new, new_params) = _norms(), _norms("cab")
    source, target = train(AdamW8bit(old.named_parameters())), AdamW8bit(new.named_parameters())
    saved = dcp_state.get_optimizer_state_dict(old, source)
    dcp_state.set_optimizer_state_dict(new, target, saved)
    assert_identical(_moments(target, new_params), _moments(source, old_params))


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_dcp_takes_the_optimizer_as_a_stateful_object(tmp_path):
    named = list(zip("abc", parameters([(64, 64), (64, 64), (30,)]), strict=True))
    source = train(AdamW8bit(named, lr=0.03))
    dcp.save({"optimizer": source}, checkpoint_id=tmp_path)
    target = train(AdamW8bit([named[1], named[0], named[2]]), steps=1)
    dcp.load({"optimizer": target}, checkpoint_id=tmp_path)
    for _, param in named:
        assert_identical(target.state[param], source.state[param])
    assert target.param_groups[0]["lr"] == 0.03
    assert int(train(target).state[named[0][1]]["step"]) == 6


def _cast(saved, dtype, which=torch.is_floating_point):
    for entry in saved["state"].values():
        entry |= {k: v.to(dtype) for k, v in entry.items() if torch.is_tensor(v) and which(v)}
    return saved


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("codec", ["lattice", "dynamic", "fp32"])
def test_a_halved_checkpoint_loads(codec, dtype, caplog):
    source = train(AdamW8bit(parameters(), codec=codec))
    target = AdamW8bit(clones(source), codec=codec)
    target.load_state_dict(_cast(source.state_dict(), dtype))
    assert "rounded floats" in caplog.text
    assert common.next_update_error(target, source) < 0.02


@pytest.mark.parametrize("codec", ["dynamic", "fp32"])
def test_second_moments_that_vanished_in_fp16_cause_no_huge_update(codec):
    optimizer = AdamW8bit([weight := nn.Parameter(torch.zeros(4096))], lr=1e-3, codec=codec)
    weight.grad = torch.full_like(weight, 1e-4)
    optimizer.step()
    optimizer.load_state_dict(_cast(optimizer.state_dict(), torch.float16))
    weight.grad.zero_()
    optimizer.step()
    assert weight.abs().max() < 2e-3


def test_integers_that_a_cast_rounded_are_refused():
    saved = _cast(train(AdamW8bit(parameters())).state_dict(), torch.float16, torch.is_tensor)
    with pytest.raises(CheckpointError, match="integer tensors were not cast"):
        AdamW8bit(parameters()).load_state_dict(saved)


@pytest.mark.parametrize("codec", ["lattice", "dynamic", "fp32"])
@pytest.mark.parametrize("rule", ["adam", "adamw", "sgd", "rmsprop", "adagrad"])
def test_state_loaded_into_torchs_optimizer_resumes_exactly_once_converted(rule, codec):
    unbroken = train(common.ours(rule, codec=codec, backend="reference"))
    resumed = common.oracle(rule, clones(unbroken))
    resumed.load_state_dict(through_a_file(unbroken.state_dict()))
    shardq8.convert(resumed)
    assert_identical(snapshot(train(resumed, first=3)), snapshot(train(unbroken, first=3)))


def test_an_option_given_to_convert_outranks_what_torch_copied_from_the_checkpoint():
    plain = torch.optim.AdamW(parameters())
    plain.load_state_dict(train(AdamW8bit(parameters())).state_dict())
    assert shardq8.state_size(shardq8.convert(plain, codec="fp32")).codes == 0


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_state_that_torchs_loader_rounded_is_refused_and_the_advice_works(dtype):
    options = {"master_weights": True, "backend": "reference"}
    unbroken = train(AdamW8bit(parameters(dtype=dtype), **options))
    plain = torch.optim.AdamW(clones(unbroken))
    plain.load_state_dict(unbroken.state_dict())
    with pytest.raises(CheckpointError, match=r"rounded .* Call shardq8.convert\(optimizer\) bef"):
        shardq8.convert(plain)
    resumed = shardq8.convert(torch.optim.AdamW(clones(unbroken)), **options)
    resumed.load_state_dict(unbroken.state_dict())
    assert_identical(snapshot(train(resumed, first=3)), snapshot(train(unbroken, first=3)))


def _resume_in_nanogpts_order(path, stage):
    def run(model, optimizer, first):
        for step in range(first, first + 2):
            torch.manual_seed(10 * step + torch.distributed.get_rank())
            model(torch.randn(4, 96)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

    model = nn.Linear(96, 96)
    unbroken = shardq8.shard(model, torch.optim.AdamW(model.parameters()), stage, codec="dynamic")
    run(*unbroken, 0)
    shardq8.save(path, *unbroken)
    run(*unbroken, 2)

    saved, resumed = torch.load(path), nn.Linear(96, 96)
    resumed.load_state_dict(saved["state_dict"])
    optimizer = torch.optim.AdamW(resumed.parameters())
    optimizer.load_state_dict(saved["optimizer_states"][0])
    run(*shardq8.shard(resumed, optimizer, stage, codec="dynamic"), 2)
    assert_identical(resumed.state_dict(), model.state_dict())


def _both_stages(folder):
    for stage in (1, 2):
        _resume_in_nanogpts_order(folder / str(stage), stage)


def test_ranks_that_load_before_sharding_resume_exactly(tmp_path):
    ranks.run(_both_stages, 2, tmp_path)
