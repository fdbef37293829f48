"""Small training tasks on real data, each with data held out."""

import argparse
import functools
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

import shardq8
from benchmarks.flags import positive
from examples.tiny_lm import TinyLM, random_windows, read_text


class Task(NamedTuple):
    model: nn.Module
    batch_loss: Callable[[int], Tensor]
    """Of the batch that a seed draws."""
    held_out_loss: Callable[[], Tensor]
    rule: str
    hyper: dict[str, Any]


class Size(NamedTuple):
    """What can be scaled up. Width and depth are those of the model trained from scratch."""

    width: int = 64
    depth: int = 2
    length: int = 32
    text: str = ""
    device: str = "cpu"
    text_crc32: int = 0
    """So that a log does not answer for a text that has changed."""

    @classmethod
    def add_flags(cls, parser: argparse.ArgumentParser) -> None:
        helps = {
            "width": "of the language model that is trained from scratch: a multiple of 32",
            "depth": "of the same",
            "length": "of each window of text, in tokens",
            "text": "a UTF-8 file, in place of Python's language reference",
            "device": "such as cuda",
        }
        for name, meaning in helps.items():
            default = cls._field_defaults[name]
            kind = positive if isinstance(default, int) else str
            parser.add_argument(f"--{name}", type=kind, default=default, help=meaning)

    @classmethod
    def of(cls, args: argparse.Namespace, parser: argparse.ArgumentParser) -> "Size":
        try:
            text = corpus(args.text).encode()
            _split(list(text), cls(length=args.length, device=args.device))
        except (AssertionError, OSError, RuntimeError, ValueError) as error:
            parser.error(str(error))
        if args.width % 32:  # narrower models would also keep all their state in fp32
            parser.error(f"--width must be a multiple of 32, not {args.width}")
        return cls(args.width, args.depth, args.length, args.text, args.device, zlib.crc32(text))


@functools.cache
def corpus(path: str) -> str:
    """Without repeated paragraphs, which would leak into the held-out tenth."""
    text = read_text(Path(path) if path else None).numpy().tobytes().decode(errors="replace")
    return "\n\n".join(dict.fromkeys(text.split("\n\n")))


def _split(tokens: list[int], size: Size) -> tuple[Tensor, Tensor]:
    if len(tokens) // 10 <= size.length:
        raise ValueError(
            f"Without repeated paragraphs the text has {len(tokens)} tokens, and the tenth that "
            f"is held out must fill a window of {size.length + 1}."
        )
    return torch.tensor(tokens, device=size.device).tensor_split([len(tokens) * 9 // 10])


def language_model(size: Size, stable_embedding: bool = False) -> Task:
    train, held_out = _split(list(corpus(size.text).encode()), size)
    model = TinyLM(size.width, size.depth, size.length)
    if stable_embedding:
        model.embedding = shardq8.StableEmbedding(256, size.width)
    return Task(
        model.to(size.device),
        lambda seed: model(random_windows(train, 16, size.length, seed)),
        lambda: model(random_windows(held_out, 512, size.length, 0)),
        "AdamW",
        {"lr": 3e-3, "weight_decay": 0.01},
    )


def fine_tune(size: Size, dtype: torch.dtype) -> Task:
    import transformers

    name = "distilbert/distilgpt2"
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    train, held_out = _split(tokenizer(corpus(size.text), verbose=False)["input_ids"], size)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)

    def loss(windows: Tensor) -> Tensor:
        logits = model(windows[:, :-1]).logits.flatten(0, 1).float()
        return functional.cross_entropy(logits, windows[:, 1:].flatten())

    return Task(
        model.to(size.device),
        lambda seed: loss(random_windows(train, 4, size.length, seed)),
        lambda: loss(random_windows(held_out, 48, size.length, 0)),
        "AdamW",
        {"lr": 1e-4, "weight_decay": 0.01},
    )


def digits(size: Size) -> Task:
    from sklearn.datasets import load_digits

    images, labels = (torch.tensor(x, device=size.device) for x in load_digits(return_X_y=True))
    images, held_out = images.float() / 16, torch.arange(len(labels)) % 5 == 0
    train = (~held_out).nonzero().flatten()
    model = nn.Sequential(
        nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10)
    ).to(size.device)

    def loss(rows: Tensor) -> Tensor:
        return functional.cross_entropy(model(images[rows]), labels[rows])

    def batch_loss(seed: int) -> Tensor:
        generator = torch.Generator().manual_seed(seed)
        return loss(train[torch.randint(len(train), (32,), generator=generator)])

    return Task(model, batch_loss, lambda: loss(held_out), "SGD", {"lr": 0.05, "momentum": 0.9})


def train(
    task: Task, optimizer: torch.optim.Optimizer, steps: int, seed: int, points: int
) -> dict[int, float]:
    """The held-out loss at `points` steps, under a warm-up and a linear decay to zero.

    It is NaN from the first training loss that is not finite.
    """
    warmup = max(steps // 20, 1)
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / warmup, (steps - step) / max(steps - warmup, 1))
    )
    marks = (max(steps * point // points, 1) for point in range(1, points + 1))
    curve = dict.fromkeys(marks, float("nan"))
    for step in range(1, steps + 1):
        task.model.train()
        loss = task.batch_loss(seed * 10**7 + step)
        if not loss.isfinite():
            break
        loss.backward()
        optimizer.step()
        task.model.zero_grad()
        scheduler.step()
        if step in curve:
            task.model.eval()
            with torch.no_grad():
                curve[step] = float(task.held_out_loss())
    return curve
