"""Seeded streams of gradients. Each yields, step by step, one gradient per tensor."""

import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from benchmarks import tasks
from shardq8.optim.options import MIN_8BIT_SIZE

Stream = Callable[[int], Iterator[list[Tensor]]]
"""Takes the number of steps."""

_SHAPE = (32, 256)


def _digits(layers: Callable[[], list[nn.Module]] | None = None) -> tasks.Task:
    """Trains the MLP for handwritten digits with AdamW, or other layers in its place."""
    task = tasks.digits(tasks.Size())
    if layers:
        del task.model[:]
        task.model.extend(layers())
    return task._replace(rule="AdamW", hyper={"lr": 1e-3})


def _convolutions() -> list[nn.Module]:
    layers: list[nn.Module] = [nn.Unflatten(1, (1, 8, 8))]
    for inputs, outputs in ((1, 16), (16, 32), (32, 64)):
        layers += [nn.Conv2d(inputs, outputs, 3), nn.BatchNorm2d(outputs), nn.ReLU()]
    return [*layers, nn.Flatten(), nn.Linear(256, 64), nn.ReLU(), nn.Linear(64, 10)]


@functools.lru_cache(maxsize=4)
def _recorded(make_task: Callable[[], tasks.Task], steps: int) -> list[list[Tensor]]:
    record = []
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        task = make_task()
    optimizer = torch.optim.AdamW(task.model.parameters(), **task.hyper)
    for step in range(steps):
        optimizer.zero_grad()
        task.batch_loss(step).backward()
        optimizer.step()
        # Smaller tensors keep fp32 state in every library, and would flatter all of them.
        record.append([p.grad for p in task.model.parameters() if p.numel() >= MIN_8BIT_SIZE])
    return record


def _training(make_task: Callable[[], tasks.Task]) -> Stream:
    return lambda steps: iter(_recorded(make_task, steps))


language_model = _training(lambda: tasks.language_model(tasks.Size()))
"""A small transformer learns the bytes of Python's reference manual."""

REAL: dict[str, Stream] = {
    "language model": language_model,
    "ReLU MLP": _training(_digits),
    "conv net": _training(lambda: _digits(_convolutions)),
}
"""These are the gradients of models that fp32 AdamW trains."""


def _noise(scale: Callable[[int, int, torch.Generator], Tensor | float]) -> Stream:
    """Gaussian noise times `scale(step, steps, generator)`."""

    def stream(steps: int) -> Iterator[list[Tensor]]:
        generator = torch.Generator().manual_seed(0)
        for step in range(steps):
            yield [torch.randn(_SHAPE, generator=generator) * scale(step, steps, generator)]

    return stream


def _every(period: int, factor: float) -> Tensor:
    return torch.where(torch.arange(_SHAPE[1]) % period == 0, factor, 1.0)


def outliers(factor: float) -> Stream:
    """One element in 128 is always `factor` times larger than the rest."""
    return _noise(lambda *_: _every(128, factor))


def spike(factor: float) -> Stream:
    """One element in 128 is `factor` times larger for a single step."""
    return _noise(lambda step, steps, _: _every(128, factor) if step == steps // 4 else 1.0)


def magnitude(size: float) -> Stream:
    return _noise(lambda *_: size)


def log_normal(sigma: float) -> Stream:
    scales = (sigma * torch.randn(_SHAPE, generator=torch.Generator().manual_seed(1))).exp()
    return _noise(lambda *_: scales)


HOSTILE: dict[str, Stream] = {
    "log-normal scales": log_normal(2),
    **{f"outliers of 1e{power}": outliers(10.0**power) for power in (3, 6, 9)},
    **{f"one spike of 1e{power}": spike(10.0**power) for power in (3, 6, 9)},
    "half drops 100-fold": _noise(lambda step, steps, _: _every(2, 0.01 ** (step > steps // 4))),
    "sparse rows": _noise(lambda _, __, rng: torch.rand(_SHAPE[0], 1, generator=rng) < 0.05),
    "half is zero": _noise(lambda *_: _every(2, 0.0)),
    **{f"magnitude 1e{power}": magnitude(10.0**power) for power in (-20, -10, 18)},
}
