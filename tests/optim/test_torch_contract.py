"""torch's own configurations and error cases, and the rest of what an Optimizer promises."""

import copy
import warnings
from unittest import mock

import pytest
import torch
from torch import nn

from shardq8 import AdamW8bit
from shardq8.optim.classes import BY_RULE_NAME
from tests.models import assert_identical
from tests.optim.common import (
    assert_close_weights,
    each_rule,
    oracle,
    ours,
    parameters,
    params_of,
    set_grads,
    snapshot,
    train,
)

pytest.importorskip("expecttest")
# Importing torch's test helpers would forbid later changes to the flags in torch.backends.
with mock.patch("torch.backends.disable_global_flags"):
    from torch.testing._internal import common_optimizers as db

INFOS = {
    name: info for info in db.optim_db if (name := info.optim_cls.__name__.lower()) in BY_RULE_NAME
}
each_info = pytest.mark.parametrize("name", [name for name in INFOS if name != "muon"])


@each_info
def test_every_configuration_steps_as_torchs_class_does(name):
    info = INFOS[name]
    inputs = db._get_optim_inputs_including_global_cliquey_kwargs(
        "cpu", torch.float32, info, skip=("differentiable",)
    )
    assert len(inputs) >= len(info.optim_inputs_func("cpu")) >= 5
    for case in inputs:
        theirs = train(info.optim_cls(parameters(), **copy.deepcopy(case.kwargs)), 7)
        actual = train(BY_RULE_NAME[name](parameters(), **case.kwargs, codec="fp32"), 7)
        assert_close_weights(actual, theirs)
        assert_identical({key: actual.defaults[key] for key in theirs.defaults}, theirs.defaults)


@each_info
def test_every_error_case_raises_as_torchs_class_does(name):
    cases = INFOS[name].optim_error_inputs_func(device="cpu", dtype=torch.float32)
    assert len(cases) >= 5
    for case in cases:
        given = case.optimizer_error_input
        params = parameters() if given.params is None else given.params
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            if case.error_on == db.OptimizerErrorEnum.CONSTRUCTION_ERROR:
                with pytest.raises(case.error_type, match=case.error_regex):
                    BY_RULE_NAME[name](params, **given.kwargs, codec="fp32")
            else:
                optimizer = BY_RULE_NAME[name](params, **given.kwargs, codec="fp32")
                with pytest.raises(case.error_type, match=case.error_regex):
                    optimizer.step()


@each_rule
def test_a_tensor_learning_rate_follows_its_scheduler(rule):
    pair = ours(rule, lr=torch.tensor([0.25])), ours(rule, lr=0.25)
    for optimizer in pair:
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        for step in range(3):
            train(optimizer, 1, first=step)
            scheduler.step()
    assert_identical(*(snapshot(optimizer)["weights"] for optimizer in pair))


def test_a_closure_runs_first_with_gradients_on_and_its_loss_is_returned():
    pair = AdamW8bit(parameters(), codec="fp32"), torch.optim.AdamW(parameters())

    def closure():
        loss = sum(param.square().sum() for param in params_of(optimizer)[:2])
        loss.backward()
        return loss

    losses = []
    for optimizer in pair:
        with torch.no_grad():
            losses.append(optimizer.step(closure))
    assert losses[0] == losses[1]
    assert_close_weights(*pair)
    assert len(pair[0].state) == 2, "a parameter without a gradient gets no state"


@each_rule
def test_hooks_run_once_and_in_order(rule):
    optimizer, calls = ours(rule), []
    kinds = [
        f"{what}_{when}"
        for what in ("step", "state_dict", "load_state_dict")
        for when in ("pre", "post")
    ]
    for kind in kinds:
        getattr(optimizer, f"register_{kind}_hook")(lambda *_, kind=kind: calls.append(kind))
    optimizer.load_state_dict(train(optimizer, 1).state_dict())
    assert calls == kinds


def test_state_dict_hooks_may_replace_the_dict():
    optimizer = train(AdamW8bit(parameters()))
    optimizer.register_state_dict_post_hook(lambda _, saved: {**saved, "note": 1})
    optimizer.register_load_state_dict_pre_hook(lambda _, saved: {**saved, "state": {}})
    saved = optimizer.state_dict()
    optimizer.load_state_dict(saved)
    assert (saved["note"], len(optimizer.state)) == (1, 0)


@each_rule
def test_a_group_added_later_has_its_own_options_and_steps(rule):
    optimizer = train(ours(rule, codec="fp32"))
    optimizer.add_param_group({"params": parameters([(50, 100)]), "lr": 0.05})
    # torch 2.11's Adagrad cannot add a group, so here it waits without gradients.
    (late,) = parameters([(50, 100)])
    expected = oracle(rule, [{"params": parameters()}, {"params": [late], "lr": 0.05}])
    for step in range(3):
        set_grads(expected, step)
        late.grad = None
        expected.step()
    assert_close_weights(train(optimizer, first=3), train(expected, first=3))


def test_a_bad_group_is_not_added():
    optimizer = AdamW8bit(parameters())
    with pytest.raises(ValueError, match="Unknown codec"):
        optimizer.add_param_group({"params": parameters(), "codec": "int4"})
    assert len(optimizer.param_groups) == 1


def test_named_parameters():
    saved = train(AdamW8bit(nn.Linear(3, 2).named_parameters())).state_dict()
    assert saved["param_groups"][0]["param_names"] == ["weight", "bias"]
    assert [entry["name"] for entry in saved["state"].values()] == ["weight", "bias"]


def test_a_step_inside_torch_compile():
    optimizer, weight = AdamW8bit(params := parameters()), params[0]

    @torch.compile(backend="aot_eager")
    def step():
        before = weight.sum()
        optimizer.step()
        return weight.sum() - before

    for number in range(3):
        set_grads(optimizer, number)
        assert step() != 0, "the compiled code must see the new weights"
    assert_identical(snapshot(optimizer), snapshot(train(AdamW8bit(parameters()))))
