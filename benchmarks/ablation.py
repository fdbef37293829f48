"""Adds the paper's parts one at a time, then `lattice`, over a sweep of Adam's hyperparameters."""

import argparse
import collections
import itertools
import math
import statistics
from typing import Any, NamedTuple

import torch

import shardq8
from benchmarks import tasks
from shardq8._text import format_table


class Variant(NamedTuple):
    book: str | None
    block_size: int | None = None
    stable_embedding: bool = False


VARIANTS = {
    "fp32": Variant(None),
    "linear, tensor-wide": Variant("linear"),
    "+ dynamic": Variant("dynamic"),
    "+ block-wise": Variant("dynamic", 256),
    "+ stable embedding": Variant("dynamic", 256, stable_embedding=True),
    "+ lattice": Variant("lattice", stable_embedding=True),
}


def _optimizer(variant: Variant, task: tasks.Task, hyper: dict[str, Any]) -> torch.optim.Optimizer:
    if variant.book == "lattice":
        return shardq8.AdamW8bit(task.model.parameters(), **hyper)
    optimizer = torch.optim.AdamW(task.model.parameters(), **hyper, fused=True)
    exempt = task.model.embedding.weight if variant.stable_embedding else None

    def round_the_state(*_: object) -> None:
        for param, state in optimizer.state.items():
            for name, signed in (("exp_avg", True), ("exp_avg_sq", False)):
                if param.numel() >= 4096 and param is not exempt and state[name].isfinite().all():
                    options = {"signed": signed, "block_size": variant.block_size}
                    packed = shardq8.quantize(state[name], variant.book, **options)
                    state[name] = shardq8.dequantize(packed)

    if variant.book:
        optimizer.register_step_post_hook(round_the_state)
    return optimizer


def _loss(args: argparse.Namespace, variant: Variant, hyper: dict[str, Any]) -> float:
    torch.manual_seed(0)
    task = tasks.language_model(args.width)
    if variant.stable_embedding:
        task.model.embedding = shardq8.StableEmbedding(256, args.width)
    return tasks.train(task, _optimizer(variant, task, hyper), args.steps, 0, 1)[args.steps]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--lr", type=float, nargs="+", default=[3e-3, 1e-2])
    parser.add_argument("--eps", type=float, nargs="+", default=[1e-8, 1e-6])
    args = parser.parse_args()
    grid = itertools.product(args.lr, args.eps, [(0.9, 0.999), (0.87, 0.99)])
    sweep = [{"lr": lr, "eps": eps, "betas": betas} for lr, eps, betas in grid]
    counts = collections.Counter(tasks.text().encode())
    guessing = -sum(n * math.log(n / counts.total()) for n in counts.values()) / counts.total()

    print(f"A run is unstable if it ends no better than byte frequencies: {math.exp(guessing):.1f}")
    rows = [["state", "unstable runs", "median perplexity of the others"]]
    for name, variant in VARIANTS.items():
        stable = [loss for hyper in sweep if (loss := _loss(args, variant, hyper)) < guessing]
        perplexity = f"{math.exp(statistics.median(stable)):.2f}" if stable else ""
        rows.append([name, f"{len(sweep) - len(stable)} of {len(sweep)}", perplexity])
    print(format_table(rows))


if __name__ == "__main__":
    main()
