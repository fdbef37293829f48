"""Holds a freshly loaded kernel to the reference, before it touches a model."""

import collections

import torch
from torch import Tensor

from shardq8.backends import reference
from shardq8.backends.work import BackendError, Hyper, Kernel, Segment, Variant

_SHAPE = (47, 61)
_START = 256
_LR = 0.1
_GROUP = {"betas": (0.8, 0.9), "eps": 1e-3, "weight_decay": 0.1}


@torch.no_grad()
def check(kernel: Kernel, variant: Variant, device: torch.device) -> None:
    """Steps a dense and a strided tensor, each with a short last block, three times."""
    generator = torch.Generator().manual_seed(0)  # our own: the user's random stream must not move
    group = collections.defaultdict(bool, _GROUP)
    hyper = Hyper(_LR, variant.rule.hyperparameters(group))

    def random(dtype: torch.dtype, strided: bool) -> Tensor:
        values = torch.randn(_SHAPE, generator=generator, dtype=torch.float32, device="cpu")
        return (values.t() if strided else values).to(dtype)

    for strided in (False, True):
        weight = random(variant.weight, strided)
        state = variant.codec.zeros(variant.rule, weight.numel() - _START, weight.device)
        state["step"] = torch.zeros((), dtype=torch.int64, device="cpu")
        for _ in range(3):
            grad = random(variant.grad, strided)
            # Each step starts from the reference's result, so that differences cannot add up.
            our_weight = weight.to(device, copy=True)
            our_state = {name: values.to(device, copy=True) for name, values in state.items()}
            ours = Segment(our_weight, our_state, variant, _START, weight.numel(), seed=1)
            theirs = Segment(weight, state, variant, _START, weight.numel(), seed=1)
            kernel([(ours, grad.to(device), hyper)])
            reference.load(variant)([(theirs, grad, hyper)])
            _compare(ours, theirs, variant)


def _compare(ours: Segment, theirs: Segment, variant: Variant) -> None:
    rule, codec = variant.rule, variant.codec
    our_state = {name: values.cpu() for name, values in ours.state.items()}
    # A value at the edge between two codes may round either way.
    state_limit = 1e-5 if codec.name == "fp32" else 5e-3
    weight_limit = max(1e-6, torch.finfo(variant.weight).eps / 10)

    _require_close("step counts", our_state["step"], theirs.state["step"], 0)
    _require_close("weights", ours.weight.cpu(), theirs.weight, weight_limit)
    decoded = codec.decode(rule, our_state), codec.decode(rule, theirs.state)
    for slot, actual, expected in zip(rule.slots, *decoded, strict=True):
        _require_close(slot.name, actual, expected, state_limit)


def _require_close(what: str, actual: Tensor, expected: Tensor, limit: float) -> None:
    error = float((actual.double() - expected.double()).norm() / expected.double().norm())
    if not error <= limit:
        raise BackendError(
            f"the kernel failed its self-check: {what} differ from the reference by {error:.2g}, "
            f"and the limit is {limit:.2g}"
        )
