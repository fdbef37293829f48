"""The step in plain torch operations. It runs on any device."""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from shardq8 import _rowmajor
from shardq8.codecs import CORRECTION, rounding
from shardq8.kernels import census
from shardq8.kernels.interface import Controls, Hyper, Kernel, Rows, Segment, Update, Variant
from shardq8.rules import Layerwise

# Bounds the fp32 temporaries. It is a multiple of every codec's block.
_CHUNK = 1 << 18


class _Chunk(NamedTuple):
    begin: int
    """Counted from the segment's start."""
    weight: Tensor
    grad: Tensor
    stored: dict[str, Tensor]
    """The segment's state, on the weight's device."""


def load(variant: Variant) -> Kernel:
    return Kernel("reference", lambda rows: _Plan(variant, rows).start)


class _Plan:
    def __init__(self, variant: Variant, rows: Rows) -> None:
        self._variant, self._segments = variant, [(segment, group) for segment, _, group in rows]

    def start(self, grads: Sequence[Tensor], hypers: Sequence[Hyper], controls: Controls) -> Update:
        if not controls.measuring and _skips(controls):
            return lambda first, stop: None
        # Read now, as by the fused kernels: a scheduler may change a tensor before the update.
        hypers = [hyper._replace(lr=float(hyper.lr)) for hyper in hypers]
        return functools.partial(self._update, grads, hypers, controls)

    @torch.no_grad()
    def _update(
        self,
        grads: Sequence[Tensor],
        hypers: Sequence[Hyper],
        controls: Controls,
        first: int,
        stop: int,
    ) -> None:
        visit = _measure if controls.measuring else _step
        for row, (segment, group) in enumerate(self._segments[first:stop], first):
            factor = _grad_factor(hypers[group], controls)
            chunks = _chunks(self._variant, segment, grads[row], factor)
            visit(self._variant, segment, chunks, hypers[group], controls)


def _skips(controls: Controls) -> bool:
    if controls.skips_nonfinite and controls.census is not None and controls.census[0]:
        return True
    return controls.found_inf is not None and bool(controls.found_inf)


def _grad_factor(hyper: Hyper, controls: Controls) -> float:
    factor = -1.0 if hyper.maximize else 1.0
    if controls.clip is not None:
        factor *= float(controls.clip)
    if controls.loss_scale is not None:
        factor = float(factor / controls.loss_scale.cpu().double())  # a scale may have sunk to 0
    return factor


def _chunks(variant: Variant, segment: Segment, grad: Tensor, factor: float) -> Iterator[_Chunk]:
    grad_start = segment.start if grad.numel() == segment.weight.numel() else 0
    for begin, end in _rowmajor.spans(0, segment.count, _CHUNK):
        views = _views(variant, segment, begin, end)
        stored = {name: view.to(segment.weight.device) for name, view in views.items()}
        weight = _rowmajor.read(segment.weight, segment.start + begin, segment.start + end)
        if variant.corrected:
            weight = rounding.corrected(weight, stored[CORRECTION.name])
        values = _rowmajor.read(grad, grad_start + begin, grad_start + end).float() * factor
        yield _Chunk(begin, weight.float(), values, stored)


def _views(variant: Variant, segment: Segment, begin: int, end: int) -> dict[str, Tensor]:
    return {f.name: segment.state[f.name][f.entries(begin, end)] for f in variant.fields()}


def _measure(
    variant: Variant, segment: Segment, chunks: Iterator[_Chunk], hyper: Hyper, controls: Controls
) -> None:
    assert controls.census is not None
    rule, step = variant.rule, int(segment.state["step"]) + 1
    for _, weight, grad, stored in chunks:
        controls.census[0] += (~grad.isfinite()).sum()
        if isinstance(rule, Layerwise):
            state = variant.codec.decode(rule, stored)
            direction = rule.direction(weight, grad, state, hyper.rest, step)[0]
            sums = census.sums_of(controls.census, segment.parameter)
            census.add_squares(sums[0], weight)
            census.add_squares(sums[1], direction)


def _step(
    variant: Variant, segment: Segment, chunks: Iterator[_Chunk], hyper: Hyper, controls: Controls
) -> None:
    rule, codec = variant.rule, variant.codec
    lr, step = float(hyper.lr), int(segment.state["step"].add_(1))
    if isinstance(rule, Layerwise):
        assert controls.census is not None
        lr *= rule.trust_ratio(hyper.rest, *census.norms(controls.census, segment.parameter))
    for begin, weight, grad, stored in chunks:
        first = segment.origin + begin
        weight, state = codec.update(rule, weight, grad, stored, lr, hyper.rest, step)
        encoded = codec.encode(rule, state, first, step)
        if variant.corrected:
            weight, encoded[CORRECTION.name] = rounding.round_with_correction(
                weight, variant.weight
            )
        elif variant.rounds_stochastically:
            noise = rounding.weight_noise(first, len(weight), step, segment.seed, weight.device)
            weight = rounding.round_stochastically(weight, variant.weight, noise)
        _rowmajor.write(segment.weight, segment.start + begin, weight)
        for name, view in _views(variant, segment, begin, begin + len(weight)).items():
            view.copy_(encoded[name])
