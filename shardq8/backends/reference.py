"""The step in plain torch operations. It runs on any device."""

import torch

from shardq8 import _rowmajor
from shardq8.backends.work import Kernel, Variant, Work
from shardq8.codecs.rounding import round_stochastically, weight_noise

# Bounds the fp32 temporaries. It is a multiple of every codec's block.
_CHUNK = 1 << 18


def load(variant: Variant) -> Kernel:
    rule, codec = variant.rule, variant.codec
    fields = codec.fields(rule)

    @torch.no_grad()
    def kernel(work: Work) -> None:
        for segment, grad, hyper in work:
            step = int(segment.state["step"].add_(1))
            grad_start = segment.start if grad.numel() == segment.weight.numel() else 0
            for begin, end in _rowmajor.spans(0, segment.count, _CHUNK):
                first = segment.start + begin
                stored = {f.name: segment.state[f.name][f.entries(begin, end)] for f in fields}
                weight, state = rule.update(
                    _rowmajor.read(segment.weight, first, segment.start + end).float(),
                    _rowmajor.read(grad, grad_start + begin, grad_start + end).float(),
                    codec.decode(rule, stored),
                    float(hyper.lr),
                    hyper.rest,
                    step,
                )
                if variant.rounds_stochastically:
                    noise = weight_noise(first, end - begin, step, segment.seed, weight.device)
                    weight = round_stochastically(weight, variant.weight, noise)
                _rowmajor.write(segment.weight, first, weight)
                for name, values in codec.encode(rule, state, first, step).items():
                    stored[name].copy_(values)

    return kernel
