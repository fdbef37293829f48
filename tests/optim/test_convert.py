"""`convert` changes an optimizer in place."""

import warnings

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

import shardq8
from shardq8 import Adam8bit, AdamW8bit
from shardq8.optim.convert import as_selectors, select
from tests.models import assert_identical
from tests.optim import common
from tests.optim.common import next_update_error, parameters, snapshot, through_a_file, train


@pytest.mark.parametrize(
    ("theirs", "ours"), [(torch.optim.Adam, Adam8bit), (torch.optim.AdamW, AdamW8bit)]
)
def test_a_converted_optimizer_is_one_of_ours(theirs, ours):
    def groups():
        first, *rest = parameters()
        return [{"params": [first], "lr": 0.1, "codec": "lattice"}, {"params": rest}]

    optimizer = theirs(groups(), weight_decay=0.1)
    held = optimizer.param_groups[0]
    assert shardq8.convert(optimizer, codec="dynamic") is optimizer
    assert type(optimizer) is ours
    assert optimizer.param_groups[0] is held
    expected = ours(groups(), weight_decay=0.1, codec="dynamic")
    assert_identical(snapshot(train(optimizer)), snapshot(train(expected)))


def test_state_carries_over():
    converted, plain = (train(torch.optim.AdamW(parameters(), lr=0.1), 5) for _ in range(2))
    shardq8.convert(converted)
    assert shardq8.state_size(converted).bytes < 0.27 * shardq8.state_size(plain).bytes
    assert next_update_error(converted, plain) < 0.02


def scheduled():
    optimizer = torch.optim.AdamW(parameters(), lr=0.1)
    warm_up = lr_scheduler.LinearLR(optimizer, 0.1, total_iters=3)
    decay = lr_scheduler.CosineAnnealingLR(optimizer, 8)
    return optimizer, lr_scheduler.SequentialLR(optimizer, [warm_up, decay], [3])


def rates(optimizer, scheduler, steps):
    seen = []
    with warnings.catch_warnings():
        warnings.simplefilter("error")  # a scheduler warns if it misses the optimizer's step
        for _ in range(steps):
            seen.append(train(optimizer, 1).param_groups[0]["lr"])
            scheduler.step()
    return seen


def test_a_scheduler_made_before_keeps_working_also_after_a_resume():
    expected = rates(*scheduled(), 8)
    optimizer, scheduler = scheduled()
    seen = rates(shardq8.convert(optimizer), scheduler, 4)
    assert shardq8.state_size(optimizer).codes, "the scheduler's wrapper still ran torch's step"
    saved = through_a_file([optimizer.state_dict(), scheduler.state_dict()])

    optimizer, scheduler = scheduled()
    shardq8.convert(optimizer).load_state_dict(saved[0])
    scheduler.load_state_dict(saved[1])
    assert seen + rates(optimizer, scheduler, 4) == expected


def test_hooks_carry_over_and_run_once():
    optimizer, calls = torch.optim.AdamW(parameters()), []
    optimizer.register_step_pre_hook(lambda *_: calls.append("before"))
    optimizer.register_step_post_hook(lambda *_: calls.append("after"))
    optimizer.register_state_dict_pre_hook(lambda _: calls.append("saved"))
    train(shardq8.convert(shardq8.convert(train(optimizer, 1))), 1).state_dict()
    assert calls == ["before", "after", "before", "after", "saved"]


def test_a_fused_optimizer_still_gets_unscaled_gradients():
    ours = shardq8.convert(torch.optim.AdamW(parameters(), eps=1.0, fused=True), codec="fp32")
    theirs = torch.optim.AdamW(parameters(), eps=1.0)
    for optimizer in (ours, theirs):
        scaler = torch.amp.GradScaler("cpu")
        scaler.scale(sum(p.square().sum() for p in optimizer.param_groups[0]["params"])).backward()
        scaler.step(optimizer)
    torch.testing.assert_close(ours.param_groups[0]["params"], theirs.param_groups[0]["params"])


class Subclass(torch.optim.AdamW):
    def step(self):
        super().step()


@pytest.mark.parametrize(
    ("cls", "options", "error", "message"),
    [
        (torch.optim.Rprop, {}, TypeError, "cannot convert torch.optim.rprop.Rprop"),
        (Subclass, {}, TypeError, "subclass would lose"),
        (torch.optim.AdamW, {"codec": "int4"}, ValueError, "Unknown codec 'int4'"),
        (torch.optim.AdamW, {"bits": 8}, TypeError, "Unknown option 'bits'"),
    ],
)
def test_a_refused_conversion_changes_nothing(cls, options, error, message):
    optimizer = train(cls(parameters()))
    before = snapshot(optimizer)
    with pytest.raises(error, match=message):
        shardq8.convert(optimizer, **options)
    assert type(optimizer) is cls
    assert_identical(snapshot(optimizer), before)


def test_a_replaced_step_is_refused():
    optimizer = torch.optim.AdamW(parameters())
    optimizer.step = lambda: None
    with pytest.raises(TypeError, match="step method .* was replaced"):
        shardq8.convert(optimizer)


def test_selectors_pick_by_type_and_by_name():
    model = nn.ModuleDict({"tokens": nn.Embedding(3, 2), "head": nn.Linear(2, 3)})
    assert select(model, nn.Embedding) == {model.tokens.weight}
    assert select(model, "head") == set(model.head.parameters())
    assert select(model, "*.bias") == {model.head.bias}
    assert not select(model, "tail")
    with pytest.raises(TypeError, match="module types and name patterns"):
        as_selectors([3])


@pytest.mark.parametrize(
    "name", ["Adam", "AdamW", "NAdam", "RAdam", "Adamax", "SGD", "RMSprop", "Adagrad", "Muon"]
)
def test_a_reference_to_step_from_before_the_conversion_takes_our_step(name):
    def build():
        groups = [{"params": [param]} for param in common.parameters(common.SHAPES[:2])]
        return getattr(torch.optim, name)(groups, **{"momentum": 0.9} if name == "SGD" else {})

    optimizer, expected = build(), common.train(shardq8.convert(build()), 2)
    step = optimizer.step
    shardq8.convert(optimizer)
    for number in range(2):
        common.set_grads(optimizer, number)
        assert step(lambda: 7) == 7
    assert_identical(common.snapshot(optimizer), common.snapshot(expected))


@pytest.mark.parametrize("name", ["SGD", "Muon"])
@pytest.mark.parametrize("foreach", [False, True])
def test_torch_cannot_restart_its_momentum_from_our_state_dict(name, foreach):
    params = common.parameters(common.SHAPES[:2])
    ours = common.train(getattr(shardq8, f"{name}8bit")(params, momentum=0.9))
    theirs = getattr(torch.optim, name)(common.clones(ours), momentum=0.9)
    theirs.load_state_dict(common.through_a_file(ours.state_dict()))
    theirs.param_groups[0]["foreach"] = foreach
    with pytest.raises((AttributeError, TypeError, RuntimeError), match="dict"):
        common.train(theirs, 1)
    assert_identical(common.params_of(theirs), params)

    common.train(shardq8.convert(theirs), 1, first=3)
    assert_identical(common.params_of(theirs), common.params_of(common.train(ours, 1, first=3)))
