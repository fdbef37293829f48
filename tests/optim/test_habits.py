"""What users' code does to torch's optimizers must work here too, or be refused by name."""

import pytest
import torch

import shardq8


def _twins(name, **options):
    weights = [torch.ones(5000, requires_grad=True) for _ in range(2)]
    ours = getattr(shardq8, f"{name}8bit")(weights[:1], **options, codec="fp32")
    return list(
        zip(weights, (ours, getattr(torch.optim, name)(weights[1:], **options)), strict=True)
    )


def _unwritten_zero(weight):
    weight.sgn().sum().backward()
    assert weight.grad.data_ptr() == 0


def _negated_view(weight):
    weight.grad = torch.full((5000,), 1 + 2j).conj().imag
    assert weight.grad.is_neg()


@pytest.mark.parametrize("backward", [_unwritten_zero, _negated_view])
@pytest.mark.parametrize("first", [True, False])
def test_gradients_whose_memory_is_not_their_value(backward, first):
    twins = _twins("AdamW", lr=0.1)
    for weight, optimizer in twins:
        if not first:
            weight.sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        backward(weight)
        optimizer.step()
    torch.testing.assert_close(twins[0][0], twins[1][0])
    grad = twins[0][0].grad
    torch.testing.assert_close(shardq8.dequantize(shardq8.quantize(grad, "linear")), grad + 0)


def test_momentum_outlasts_a_step_without_it():
    twins = _twins("SGD", lr=1, momentum=0.9)
    for weight, optimizer in twins:
        weight.grad = torch.ones(5000)
        for optimizer.param_groups[0]["momentum"] in (0.9, 0.9, 0, 0.9):
            optimizer.step()
    torch.testing.assert_close(twins[0][0], twins[1][0])


@pytest.mark.parametrize("count", [0, torch.tensor(0.0)])
def test_the_step_count_can_be_reset_in_torchs_form(count):
    weight = torch.ones(5000)
    optimizer, weight.grad = shardq8.AdamW8bit([weight], lr=0.1, weight_decay=0), torch.ones(5000)
    optimizer.step()
    optimizer.state[weight]["step"] = count
    optimizer.step()
    assert optimizer.state[weight]["step"] == 1
    # The moments hold two steps, and are corrected as if they held one.
    torch.testing.assert_close(
        weight, torch.full_like(weight, 0.9 - 0.19 / 1.999**0.5), rtol=0, atol=2e-3
    )


def test_replacing_a_gradient_after_clipping_warns():
    (weight, optimizer), _ = _twins("SGD", lr=1)
    weight.sum().backward()
    optimizer.clip_grad_norm_(1.0)
    weight.grad = weight.grad.nan_to_num()
    with pytest.warns(RuntimeWarning, match="not clipped"):
        optimizer.step()


def test_gradients_made_in_inference_mode_are_clipped():
    (weight, optimizer), _ = _twins("SGD", lr=1)
    with torch.inference_mode():
        weight.grad = torch.ones(5000)
    optimizer.clip_grad_norm_(1.0)
    optimizer.step()
    assert (weight - 1).norm().item() == pytest.approx(1, rel=1e-4)


def test_other_libraries_arguments_get_directions():
    (weight, optimizer), _ = _twins("AdamW")
    with pytest.raises(TypeError, match="max_norm first"):
        optimizer.clip_grad_norm_([weight], 1.0)
    with pytest.raises(TypeError, match="codec='fp32'"):
        shardq8.AdamW8bit([weight], optim_bits=32)


def test_param_groups_in_another_order_are_refused():
    named = [(name, torch.ones(3, requires_grad=True)) for name in "ab"]
    saved, reordered = (
        shardq8.AdamW8bit([{"params": [pair]} for pair in order]) for order in (named, named[::-1])
    )
    sum(weight.sum() for _, weight in named).backward()
    saved.step()
    with pytest.raises(shardq8.CheckpointError, match="'a' was saved in param group 0"):
        reordered.load_state_dict(saved.state_dict())


def test_radams_state_is_not_taken_for_adams():
    (weight, optimizer), _ = _twins("Adam")
    other = torch.optim.RAdam([weight])
    weight.sum().backward()
    other.step()
    with pytest.raises(shardq8.CheckpointError, match="another rule"):
        optimizer.load_state_dict(other.state_dict())
