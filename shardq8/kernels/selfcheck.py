"""Compares a freshly loaded kernel with the reference, before it touches a model."""

import torch
from torch import Tensor

from shardq8.codecs import CORRECTION
from shardq8.codecs.rounding import corrected
from shardq8.kernels import census, reference
from shardq8.kernels.interface import BackendError, Controls, Hyper, Kernel, Segment, Variant

_SHAPE = (47, 61)
_START = 256
_LR = 0.1


@torch.no_grad()
def check(kernel: Kernel, variant: Variant, device: torch.device) -> None:
    """Steps a dense and a strided tensor, each with a short last block, three times.

    A fourth step has an infinite gradient, and must be skipped.
    """
    generator = torch.Generator().manual_seed(0)  # our own: the user's random stream must not move
    hyper = Hyper(_LR, variant.rule.example)

    def random(dtype: torch.dtype, strided: bool) -> Tensor:
        values = torch.randn(_SHAPE, generator=generator, dtype=torch.float32, device="cpu")
        return (values.t() if strided else values).to(dtype)

    for strided in (False, True):
        weight = random(variant.weight, strided)
        state = {f.name: f.zeros(weight.numel() - _START, weight.device) for f in variant.fields()}
        state["step"] = torch.zeros((), dtype=torch.int64, device="cpu")
        for _ in range(3):
            grad = random(variant.grad, strided)
            # Each step starts from the reference's result, so that differences cannot add up.
            our_weight = weight.to(device, copy=True)
            our_state = {name: values.to(device, copy=True) for name, values in state.items()}
            ours = Segment(our_weight, our_state, variant, _START, weight.numel(), seed=1)
            theirs = Segment(weight, state, variant, _START, weight.numel(), seed=1)
            _step(kernel, ours, grad.to(device), hyper)
            _step(reference.load(variant), theirs, grad, hyper)
            _compare(ours, theirs, variant)
        grad[-1, -1] = torch.inf
        _step(kernel, ours, grad.to(device), hyper)
        _require_close("skipped steps", ours.state["step"].cpu(), theirs.state["step"], 0)


def _step(kernel: Kernel, segment: Segment, grad: Tensor, hyper: Hyper) -> None:
    # Not a round number, with which 16-bit gradients could cancel the decay exactly.
    clip = grad.new_full((), 0.7310586, dtype=torch.float32)
    controls = Controls(clip, census=census.empty(1, grad.device), skips_nonfinite=True)
    kernel([(segment, grad, hyper)], controls._replace(measuring=True))
    kernel([(segment, grad, hyper)], controls)


def _compare(ours: Segment, theirs: Segment, variant: Variant) -> None:
    rule, codec = variant.rule, variant.codec
    our_state = {name: values.cpu() for name, values in ours.state.items()}
    # A value at the edge between two codes may round either way. In 4 bits, a block whose scale
    # does so costs about 0.02, and a wrong dither 0.2.
    state_limit = {"fp32": 1e-5, "lattice4": 5e-2}.get(codec.name, 5e-3)
    weight_limit = max(1e-6, torch.finfo(variant.weight).eps / 10)

    _require_close("step counts", our_state["step"], theirs.state["step"], 0)
    _require_close("weights", ours.weight.cpu(), theirs.weight, weight_limit)
    if variant.corrected:
        masters = (
            corrected(each.weight.reshape(-1)[_START:].cpu(), each.state[CORRECTION.name].cpu())
            for each in (ours, theirs)
        )
        _require_close("master weights", next(masters), next(masters), 1e-6)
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
