"""Every rule of the installed bitsandbytes converts and imports."""

import contextlib

import pytest
import torch

import shardq8
from shardq8 import CheckpointError
from tests.optim.common import (
    clones,
    next_update_error,
    ours,
    parameters,
    params_of,
    through_a_file,
    train,
)

bnb = pytest.importorskip("bitsandbytes")

# Its 8-bit LAMB and LARS take no norms, so the 32-bit classes stand for those rules. Its LAMB takes
# that of the update before bias correction, which matters only while the cap binds.
PEERS = {
    "adam": ("Adam8bit", {"weight_decay": 0.1}),
    "adamw": ("PagedAdamW8bit", {"betas": (0.8, 0.9)}),
    "sgd": ("SGD8bit", {"momentum": 0.8, "weight_decay": 0.1}),
    "rmsprop": ("RMSprop32bit", {"alpha": 0.9, "momentum": 0.5}),
    "adagrad": ("Adagrad8bit", {"eps": 1e-3}),
    "lion": ("Lion8bit", {"betas": (0.8, 0.95), "weight_decay": 0.1}),
    "ademamix": ("AdEMAMix8bit", {"alpha": 3.0, "t_alpha": 20, "t_beta3": 20}),
    "lamb": ("LAMB32bit", {"max_unorm": 30.0}),
    "lars": ("LARS32bit", {"momentum": 0.8, "weight_decay": 0.1}),
}
OURS = {name.lower().removesuffix("8bit"): getattr(shardq8, name) for name in shardq8.__all__}
each_rule = pytest.mark.parametrize("rule", PEERS)
pytestmark = pytest.mark.filterwarnings("ignore:Paged optimizers")


def peer(rule, steps=5):
    name, options = PEERS[rule]
    return train(getattr(bnb.optim, name)(parameters(), lr=0.25, **options), steps)


def notice(rule):
    takes_norms = rule in ("lamb", "lars")
    return (
        pytest.warns(UserWarning, match="trust_clip") if takes_norms else contextlib.nullcontext()
    )


@each_rule
@pytest.mark.parametrize("steps", [0, 5])
def test_a_converted_optimizer_takes_the_same_next_step(rule, steps):
    with notice(rule):
        converted = shardq8.convert(peer(rule, steps), codec="fp32")
    assert type(converted) is OURS[rule]
    assert converted.param_groups[0].keys() == {"params", *ours(rule).defaults}
    assert next_update_error(converted, peer(rule, steps)) < 1e-4


@each_rule
@pytest.mark.parametrize("steps", [0, 5])
def test_a_file_resumes_on_the_same_next_step(rule, steps):
    source = peer(rule, steps)
    # Its files lack max_unorm.
    trust = {"trust_coefficient": 30.0} if rule == "lamb" else {}
    target = OURS[rule](clones(source), codec="fp32", **trust)
    with notice(rule):
        target.load_state_dict(through_a_file(source.state_dict()))
    assert next_update_error(target, source) < 1e-4


def test_ademamixs_stacked_state_is_copied_exactly():
    theirs = next(iter(peer("ademamix").state.values()))
    state = next(iter(shardq8.convert(peer("ademamix"), codec="dynamic").state.values()))
    for row, name in enumerate(["exp_avg", "exp_avg_slow"]):
        assert torch.equal(state[f"{name}_codes"], theirs["state1"][row].view(-1))
        assert torch.equal(state[f"{name}_scales"], theirs["absmax1"][row])


def test_rules_with_one_moment_are_told_apart():
    rules = {"sgd", "rmsprop", "adagrad", "lion"}
    for rule in rules:
        for other in rules - {rule} | {"adamw", "ademamix"}:
            with pytest.raises(CheckpointError, match="another rule"):
                ours(rule).load_state_dict(peer(other, 1).state_dict())


@pytest.fixture
def manager():
    yield bnb.optim.GlobalOptimManager.get_instance()
    bnb.optim.GlobalOptimManager.get_instance().initialize()


def test_what_it_keeps_in_32_bits_stays_so(manager):
    embedding, others = bnb.nn.StableEmbedding(100, 64), parameters()
    optimizer = bnb.optim.AdamW8bit([embedding.weight, *others], min_8bit_size=5000)
    saved = train(shardq8.convert(optimizer), 1).state_dict()["state"]
    assert [entry["codec"] for entry in saved.values()] == ["fp32", "lattice", "fp32", "fp32"]


def test_what_would_be_lost_is_refused(manager):
    optimizer = bnb.optim.SGD8bit(parameters(), lr=0.1, momentum=0.9)
    torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=10)
    with pytest.raises(ValueError, match="before making the scheduler"):
        shardq8.convert(optimizer)
    optimizer = bnb.optim.AdamW8bit(parameters())
    manager.override_config(params_of(optimizer)[0], "lr", 0.5)
    with pytest.raises(ValueError, match="overrides 'lr'"):
        shardq8.convert(optimizer)
    assert type(optimizer) is bnb.optim.AdamW8bit
