"""Makes segments, steps them, and compares their bits."""

from typing import NamedTuple

import torch

from shardq8.kernels import census, kernel_for
from shardq8.kernels.interface import PLAIN, Segment
from shardq8.rules import Layerwise

CPU = torch.device("cpu")


class Backend(NamedTuple):
    name: str
    device: torch.device
    chunk: int
    """Weights per unit of work."""

    def kernel(self, case):
        return with_census(kernel_for(self.name, case.variant, self.device), case.variant)


def with_census(kernel, variant):
    """Measures first where the rule needs norms. Runs of one tensor are one parameter."""
    if not isinstance(variant.rule, Layerwise):
        return kernel

    def measure_and_step(work, controls=PLAIN):
        if controls.census is not None:
            return kernel(work, controls)
        places, placed = {}, []
        for each, grad, hyper in work:
            place = places.setdefault(id(each.weight), len(places))
            run = each.start, each.start + each.count
            placed.append(
                (Segment(each.weight, each.state, variant, *run, each.seed, place), grad, hyper)
            )
        controls = controls._replace(census=census.empty(len(places), each.weight.device))
        kernel(placed, controls._replace(measuring=True))
        return kernel(placed, controls)

    return measure_and_step


def random(shape, seed, dtype=torch.float32, device=CPU):
    """Values of mixed magnitudes, as gradients have."""
    generator = torch.Generator().manual_seed(seed)
    values, scales = (torch.randn(shape, generator=generator) for _ in range(2))
    return (0.1 * values * scales.exp()).to(device, dtype)


def new_segment(case, weight, start=0, stop=None, seed=7):
    """A run of `weight`, with zero state."""
    variant, stop = case.variant, weight.numel() if stop is None else stop
    state = {field.name: field.zeros(stop - start, weight.device) for field in variant.fields()}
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
