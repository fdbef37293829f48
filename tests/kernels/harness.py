"""Makes segments, steps them, and compares their bits."""

from typing import NamedTuple

import torch

from shardq8.backends import kernel_for
from shardq8.backends.work import Segment

CPU = torch.device("cpu")


class Backend(NamedTuple):
    name: str
    device: torch.device
    chunk: int
    """Weights per unit of work."""

    def kernel(self, case):
        return kernel_for(self.name, case.variant, self.device)


def random(shape, seed, dtype=torch.float32, device=CPU):
    """Values of mixed magnitudes, as gradients have."""
    generator = torch.Generator().manual_seed(seed)
    values, scales = (torch.randn(shape, generator=generator) for _ in range(2))
    return (0.1 * values * scales.exp()).to(device, dtype)


def new_segment(case, weight, start=0, stop=None, seed=7):
    """A run of `weight`, with zero state."""
    variant, stop = case.variant, weight.numel() if stop is None else stop
    state = variant.codec.zeros(variant.rule, stop - start, weight.device)
    state["step"] = torch.zeros((), dtype=torch.int64, device=weight.device)
    return Segment(weight, state, variant, start, stop, seed)


def random_segment(case, shape, device=CPU):
    return new_segment(case, random(shape, 0, case.weight, device))


def gradient(case, segment, step):
    return random(segment.weight.shape, 1 + step, case.grad, segment.weight.device)


def train(kernel, case, segments, steps=3, hyper=None, arrange=lambda segment, grad: grad):
    """Steps all segments in one call per step. The gradients depend only on shape and step."""
    hyper = hyper or case.hyper()
    for step in range(steps):
        kernel([(each, arrange(each, gradient(case, each, step)), hyper) for each in segments])
    return segments


def contents(segment):
    return {"weight": segment.weight, **segment.state}


def raw(tensor):
    """The bytes in row-major order, under which NaN equals itself and -0 is not 0."""
    dense = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor)
    return dense.view(-1).view(torch.uint8)


def assert_same_bits(actual, expected):
    assert actual.keys() == expected.keys()
    for name in expected:
        assert torch.equal(raw(actual[name]), raw(expected[name])), f"{name} differs"


def assert_same_segments(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        assert_same_bits(contents(ours), contents(theirs))


def mixed_segments(case, chunk):
    """One segment for each path through a kernel. Each tensor ends where its memory ends."""
    sizes = [0, 1, 127, 129, 256, 1000, chunk + 300]
    segments = [random_segment(case, (size,)) for size in sizes]
    segments.append(new_segment(case, random((37, 29), 0, case.weight).t(), start=256))
    segments.append(new_segment(case, random((1026,), 0, case.weight)[1:]))
    return segments
