"""Any tensor is stepped where it lies, or refused before anything changes."""

import copy

import pytest
import torch
from torch import nn

from shardq8 import AdamW8bit
from tests.models import assert_identical
from tests.optim.common import parameters, params_of, set_grads, snapshot, train

TENSORS = {
    "empty": lambda: torch.randn(0, 3),
    "scalar": lambda: torch.randn(()),
    "channels_last": lambda: torch.randn(16, 33, 3, 3).to(memory_format=torch.channels_last),
    "transposed": lambda: torch.randn(70, 90).t(),
    "sliced": lambda: torch.randn(100, 200)[3:, 1::2],
}


@pytest.mark.parametrize("make", TENSORS.values(), ids=TENSORS)
def test_a_tensor_keeps_its_strides_and_storage(make):
    weight = make()
    dense, place = weight.clone(memory_format=torch.contiguous_format), weight.data_ptr()
    exact, strides = dense.double(), weight.stride()
    assert_identical(snapshot(train(AdamW8bit([weight]))), snapshot(train(AdamW8bit([dense]))))
    assert (weight.data_ptr(), weight.stride()) == (place, strides)
    train(torch.optim.AdamW([exact]))
    torch.testing.assert_close(weight.double(), exact, rtol=0, atol=2e-4)


def test_autograd_notices_a_step():
    optimizer = AdamW8bit(parameters())
    loss = params_of(optimizer)[0].square().sum()
    train(optimizer, 1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def new_data(optimizer):
    for param in params_of(optimizer):
        param.data = param.data.clone()
    return optimizer


def new_strides(optimizer):
    param = params_of(optimizer)[0]
    param.data = param.data.view(128, 64).t().copy_(param.data.clone())
    return optimizer


def new_state(optimizer):
    for state in optimizer.state.values():
        state.update(copy.deepcopy(state))
    return optimizer


@pytest.mark.parametrize("move", [new_data, new_strides, new_state, copy.deepcopy])
def test_no_pointer_goes_stale(move):
    original = train(AdamW8bit(parameters()))
    moved = train(move(original), first=3)
    assert_identical(snapshot(moved), snapshot(train(AdamW8bit(parameters()), 6)))


def test_a_model_may_change_its_dtype_between_steps():
    optimizer = train(AdamW8bit(parameters(), lr=0.1))
    for param in params_of(optimizer):
        param.grad, param.data = None, param.data.bfloat16()
    expected = train(AdamW8bit(parameters(), lr=0.1), 4)
    ours = [param.float() for param in params_of(train(optimizer, 1, first=3))]
    torch.testing.assert_close(ours, params_of(expected), rtol=0.02, atol=0.005)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex64])
def test_other_dtypes_are_refused_by_name(dtype):
    with pytest.raises(TypeError, match=f"'odd' is {dtype}"):
        AdamW8bit([("odd", nn.Parameter(torch.zeros(3, dtype=dtype)))])


def sparse(optimizer):
    last = params_of(optimizer)[-1]
    last.grad = last.grad.to_sparse()


def added(make):
    def add(optimizer):
        weight = make(params_of(optimizer)[0].detach())
        weight.grad = torch.ones_like(weight)
        optimizer.add_param_group({"params": [weight]})

    return add


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (sparse, "sparse gradients"),
        (added(lambda first: first[3:5]), "share memory"),
        (added(lambda _: torch.zeros(1).expand(5)), "share memory"),
        (added(lambda _: torch.zeros(5).double()), "float64"),
    ],
)
def test_a_refused_step_changes_nothing(spoil, message):
    optimizer = train(AdamW8bit(parameters()))
    set_grads(optimizer, 3)
    spoil(optimizer)
    before = snapshot(optimizer)
    with pytest.raises((RuntimeError, TypeError, ValueError), match=message):
        optimizer.step()
    assert_identical(snapshot(optimizer), before)
