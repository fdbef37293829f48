"""Holds a kernel's step to torch.optim's in float64, from the same weights and state."""

import torch

from shardq8 import _rowmajor
from shardq8.codecs import CORRECTION
from shardq8.codecs.rounding import corrected
from tests.kernels.cases import LR


def checked_step(kernel, case, segments, grads):
    """The gradients are flat, or belong to segments that cover their whole parameter."""
    exact = [_exact_step(case, *pair) for pair in zip(segments, grads, strict=True)]
    hyper = case.hyper()
    kernel([(segment, grad, hyper) for segment, grad in zip(segments, grads, strict=True)])
    for segment, (weight, state, step) in zip(segments, exact, strict=True):
        assert int(segment.state["step"]) == step
        if segment.count:
            _assert_rounded_from(_weights(segment), weight, case)
            _assert_encoded_from(segment, state, step, case.variant)


def spacing(values, dtype):
    """The gap between the numbers of `dtype` on either side of each value."""
    info = torch.finfo(dtype)
    return info.eps * values.double().abs().clamp(min=info.tiny).log2().floor().exp2()


def _weights(segment):
    flat = _rowmajor.read(segment.weight, segment.start, segment.start + segment.count)
    if CORRECTION.name in segment.state:
        flat = corrected(flat, segment.state[CORRECTION.name])
    return flat.to("cpu", torch.float64, copy=True)


def _stored(segment):
    return {name: values.cpu() for name, values in segment.state.items()}


def _exact_step(case, segment, grad):
    weight, state, step = _torch_step(case, segment, grad)
    if case.codec_name != "lattice4":
        return weight, state, step
    # Its update goes beyond the learning rate only as far as it would from larger moments.
    spacings = _stored(segment)["exp_avg_sq_scales"].repeat_interleave(32)[: segment.count] & 7
    slack = torch.tensor([1.0625, 1.125, 1.25, 1.5, 2, 4, 16], dtype=torch.float64)[spacings.long()]
    decayed = _weights(segment) * (1 - LR * case.oracle(weight).defaults["weight_decay"])
    limit = (_torch_step(case, segment, grad, slack)[0] - decayed).abs().clamp(min=LR)
    kept = (limit / (weight - decayed).abs()).clamp(max=1)
    return decayed + (weight - decayed) * kept, [state[0] * kept, state[1]], step


def _torch_step(case, segment, grad, slack=None):
    rule, codec = case.variant.rule, case.variant.codec
    step, weight = int(segment.state["step"]), _weights(segment)
    weight.grad = grad.cpu().double().reshape(-1)
    optimizer = case.oracle(weight)
    state = optimizer.state[weight]
    if step:  # before that, torch sets the state up itself
        state["step"] = torch.tensor(float(step))
        decoded = [values.double() for values in codec.decode(rule, _stored(segment))]
        if slack is not None:
            decoded = [decoded[0] * slack, decoded[1] * slack**2]
        state.update(zip(rule.torch_names, rule.to_torch(decoded), strict=True))
        if isinstance(optimizer, torch.optim.NAdam):
            state["mu_product"] = _mu_product(case, step)
    optimizer.step()
    return weight, rule.from_torch([state[name] for name in rule.torch_names]), step + 1


def _mu_product(case, steps):
    """torch's own, from a weight that has taken as many steps."""
    weight = torch.zeros(())
    weight.grad, optimizer = torch.zeros(()), case.oracle(weight)
    for _ in range(steps):
        optimizer.step()
    return optimizer.state[weight]["mu_product"]


def _assert_rounded_from(actual, exact, case):
    limit = 3e-7 * exact.abs() + 1e-4 * LR
    if case.weight != torch.float32 and not case.corrected:
        limit += spacing(exact, case.weight) * (1 if case.stochastic else 0.5)
    excess = ((actual - exact).abs() / limit).max()
    assert excess <= 1, f"a weight of {len(exact)} is off by {excess:.3g} times the limit"


def _assert_encoded_from(segment, exact, step, variant):
    rule, codec = variant.rule, variant.codec

    def encoded(factor):
        return codec.encode(rule, [(slot * factor).float() for slot in exact], segment.start, step)

    stored, expected, below, above = _stored(segment), *map(encoded, (1, 1 - 1e-5, 1 + 1e-5))
    # Where fp32's rounding can tip a 16-bit scale either way, the codes cannot be predicted.
    settled = torch.ones(-(-segment.count // codec.block), dtype=torch.bool)
    for field in codec.fields(rule):
        if field.kind == "scales" and field.dtype != torch.float32:
            settled &= below[field.name] == above[field.name]
    settled_weights = settled.repeat_interleave(codec.block)[: segment.count]

    for field in codec.fields(rule):
        ours, theirs = stored[field.name], expected[field.name]
        where = f"{field.name} of {segment.count} weights"
        if field.dtype == torch.float32:
            floor = 1e-6 * float(theirs.abs().mean())  # for sums that cancel
            assert torch.allclose(ours, theirs, rtol=1e-5, atol=floor), where
        elif field.kind == "scales":
            assert torch.equal(ours[settled], theirs[settled]), where
        else:
            gaps = (ours.int() - theirs.int()).abs() * settled_weights
            assert gaps.max() <= 1, where
            assert gaps.sum() <= 1 + segment.count // 2000, where
