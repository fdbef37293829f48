"""Small training tasks on real data, each with data held out."""

import functools
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from examples.tiny_lm import TinyLM, random_windows


class Task(NamedTuple):
    model: nn.Module
    batch_loss: Callable[[int], Tensor]
    """Of the batch that a seed draws."""
    held_out_loss: Callable[[], Tensor]
    rule: str
    hyper: dict[str, Any]


@functools.cache
def text() -> str:
    """Python's language reference, without the repeats that would leak into the held-out tenth."""
    return "\n\n".join(dict.fromkeys("\n\n".join(topics.values()).split("\n\n")))


def _split(tokens: Tensor) -> tuple[Tensor, Tensor]:
    return tokens[: len(tokens) * 9 // 10], tokens[len(tokens) * 9 // 10 :]


def language_model(width: int, batch: int = 16) -> Task:
    train, held_out = _split(torch.tensor(list(text().encode())))
    model, checked = TinyLM(width, depth=2, length=32), random_windows(held_out, 512, 32, 0)
    return Task(
        model,
        lambda seed: model(random_windows(train, batch, 32, seed)),
        lambda: model(checked),
        "AdamW",
        {"lr": 3e-3, "weight_decay": 0.01},
    )


def fine_tune(dtype: torch.dtype, batch: int = 4) -> Task:
    import transformers

    name = "distilbert/distilgpt2"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    train, held_out = _split(torch.tensor(tokenizer(text(), verbose=False)["input_ids"]))
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)

    def loss(windows: Tensor) -> Tensor:
        logits = model(windows[:, :-1]).logits.flatten(0, 1).float()
        return functional.cross_entropy(logits, windows[:, 1:].flatten())

    return Task(
        model,
        lambda seed: loss(random_windows(train, batch, 32, seed)),
        lambda: loss(random_windows(held_out, 16, 32, 0)),
        "AdamW",
        {"lr": 1e-4, "weight_decay": 0.01},
    )


def digits(batch: int = 32) -> Task:
    from sklearn.datasets import load_digits

    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    images, held_out = images.float() / 16, torch.arange(len(labels)) % 5 == 0
    train = (~held_out).nonzero().flatten()
    model = nn.Sequential(
        nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10)
    )

    def loss(rows: Tensor) -> Tensor:
        return functional.cross_entropy(model(images[rows]), labels[rows])

    def batch_loss(seed: int) -> Tensor:
        generator = torch.Generator().manual_seed(seed)
        return loss(train[torch.randint(len(train), (batch,), generator=generator)])

    return Task(model, batch_loss, lambda: loss(held_out), "SGD", {"lr": 0.05, "momentum": 0.9})


def train(
    task: Task, optimizer: torch.optim.Optimizer, steps: int, seed: int, points: int
) -> dict[int, float]:
    """The held-out loss at `points` steps, under a warm-up and a linear decay to zero."""
    warmup = max(steps // 20, 1)
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / warmup, (steps - step) / max(steps - warmup, 1))
    )
    curve, marks = {}, {steps * point // points for point in range(1, points + 1)}
    for step in range(1, steps + 1):
        task.model.train()
        loss = task.batch_loss(seed * 10**7 + step)
        if not loss.isfinite():
            return curve | {steps: float("nan")}
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        if step in marks:
            task.model.eval()
            with torch.no_grad():
                curve[step] = float(task.held_out_loss())
    return curve
