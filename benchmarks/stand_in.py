"""A model with real parameters, whose passes take a given time in place of doing arithmetic.

Each parameter is a layer of its own, so gradients appear one by one, as those of a real model do.
"""

import functools
import math
import time
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.shapes import Shapes
from tests import pretend_gpu

FORWARD, BACKWARD = "forward", "backward"


class _Spend(torch.autograd.Function):
    """On a pretend GPU its time goes on the stream's clock. On a CPU it sleeps."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, seconds: float) -> Tensor:
        context.save_for_backward(weight)
        context.seconds = seconds
        if weight.is_cuda:
            pretend_gpu.compute(FORWARD, seconds, [weight])
        else:
            _sleep_until(time.perf_counter() + seconds)
        return torch.empty_like(inputs)

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        (weight,), seconds = context.saved_tensors, 2 * context.seconds
        end, result = time.perf_counter() + seconds, torch.empty_like(weight)
        if weight.is_cuda:
            pretend_gpu.compute(BACKWARD, seconds, [weight], [result])
        else:
            result.copy_(_noise(weight.shape, weight.dtype))
            _sleep_until(end)
        return grad, result, None


def _sleep_until(end: float) -> None:
    time.sleep(max(end - time.perf_counter(), 0))


@functools.cache
def _noise(shape: torch.Size, dtype: torch.dtype) -> Tensor:
    return torch.randn(shape, dtype=dtype)


class _Layer(nn.Module):
    def __init__(self, weight: Tensor, seconds: float) -> None:
        super().__init__()
        self.weight, self.seconds = nn.Parameter(weight), seconds

    def forward(self, inputs: Tensor) -> Tensor:
        # A custom function's arguments bypass __torch_function__, which a real layer's do not.
        return _Spend.apply(inputs, self.weight.view_as(self.weight), self.seconds)


def model(
    blocks: list[Shapes], dtype: torch.dtype, device: str, seconds: float, embeds: bool = False
) -> nn.Sequential:
    """Both passes together take `seconds`, of which backward has two thirds.

    A layer's time is in proportion to its size. With `embeds`, the first block takes none.
    """
    per_weight = seconds / 3 / sum(math.prod(shape) for block in blocks[embeds:] for shape in block)
    make = torch.empty if device == "cuda" else torch.randn

    def layer(shape: tuple[int, ...], is_free: bool) -> _Layer:
        weight = make(shape, dtype=dtype, device=device)
        return _Layer(weight, 0.0 if is_free else per_weight * weight.numel())

    return nn.Sequential(
        *(
            nn.Sequential(*(layer(shape, embeds and not index) for shape in block))
            for index, block in enumerate(blocks)
        )
    )
