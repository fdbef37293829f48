"""How far 8-bit updates are from fp32 updates, on the same gradients.

python -m benchmarks.fidelity
"""

import argparse
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

import shardq8
from benchmarks import streams
from shardq8._text import format_table

Factory = Callable[[list[Tensor]], Optimizer]


class Fidelity(NamedTuple):
    error: float
    """The L2 norm of all errors, relative to that of all fp32 updates."""
    peak: float
    """The largest update of any weight, relative to fp32's largest."""


def measure(
    gradients: Iterable[list[Tensor]], exact: Factory, others: Mapping[str, Factory]
) -> dict[str, Fidelity]:
    """Weights go back to zero before each step, so that what they hold after it is the update."""
    optimizers: list[Optimizer] = []
    squares, peaks = torch.zeros(2, 1 + len(others), dtype=torch.float64)
    for grads in gradients:
        optimizers = optimizers or [
            make([torch.zeros_like(grad, requires_grad=True) for grad in grads])
            for make in (exact, *others.values())
        ]
        updates = torch.stack([_update(optimizer, grads) for optimizer in optimizers]).double()
        peaks = torch.maximum(peaks, updates.abs().amax(dim=1))
        updates[1:] -= updates[0]
        squares += updates.square().sum(dim=1)
    figures = zip((squares / squares[0]).sqrt().tolist(), (peaks / peaks[0]).tolist(), strict=True)
    return dict(zip(others, [Fidelity(*pair) for pair in figures][1:], strict=True))


@torch.no_grad()
def _update(optimizer: Optimizer, grads: list[Tensor]) -> Tensor:
    weights = optimizer.param_groups[0]["params"]
    for weight, grad in zip(weights, grads, strict=True):
        weight.zero_()
        weight.grad = grad.clone()
    optimizer.step()
    return torch.cat([weight.view(-1) for weight in weights])


def adamw(gradients: Iterable[list[Tensor]]) -> dict[str, Fidelity]:
    import bitsandbytes

    others: dict[str, Factory] = {
        "lattice": shardq8.AdamW8bit,
        "dynamic": lambda params: shardq8.AdamW8bit(params, codec="dynamic"),
        "bitsandbytes": bitsandbytes.optim.AdamW8bit,
    }
    return measure(gradients, torch.optim.AdamW, others)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    results = adamw(streams.language_model(parser.parse_args().steps))
    rows = [(name, f"{error:.1%}", f"{peak:.2f}") for name, (error, peak) in results.items()]
    print(format_table([("AdamW", "error", "largest update"), *rows]))


if __name__ == "__main__":
    main()
