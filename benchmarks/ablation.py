"""Adds the paper's parts one at a time, then `lattice`, over a sweep of Adam's hyperparameters."""

import argparse
import collections
import itertools
import math
import statistics
from typing import Any, NamedTuple

import torch

import shardq8
from benchmarks import sweep, tasks
from benchmarks.flags import positive
from shardq8._text import format_table
from shardq8.optim.options import MIN_8BIT_SIZE


class Variant(NamedTuple):
    code_book: str | None
    block_size: int | None = None
    stable_embedding: bool = False


VARIANTS = {
    "fp32": Variant(None),
    "linear, tensor-wide": Variant("linear"),
    "+ dynamic": Variant("dynamic"),
    "+ block-wise": Variant("dynamic", 256),
    "+ stable embedding": Variant("dynamic", 256, stable_embedding=True),
    "+ lattice": Variant("lattice", stable_embedding=True),
    # The stable embedding changes the model, so these two tell its effect from the state's.
    "fp32, stable embedding": Variant(None, stable_embedding=True),
    "lattice, plain embedding": Variant("lattice"),
}


class Case(NamedTuple):
    variant: str
    hyper: dict[str, Any]
    steps: int
    size: tasks.Size


def _optimizer(variant: Variant, task: tasks.Task, hyper: dict[str, Any]) -> torch.optim.Optimizer:
    if variant.code_book == "lattice":
        return shardq8.AdamW8bit(task.model.parameters(), **hyper)
    optimizer = torch.optim.AdamW(task.model.parameters(), **hyper, fused=True)
    exempt = task.model.embedding.weight if variant.stable_embedding else None
    rounded = {p for p in task.model.parameters() if p.numel() >= MIN_8BIT_SIZE and p is not exempt}

    def round_the_state(*_: object) -> None:
        for param, state in optimizer.state.items():
            for name, signed in (("exp_avg", True), ("exp_avg_sq", False)):
                if param in rounded and state[name].isfinite().all():
                    options = {"signed": signed, "block_size": variant.block_size}
                    packed = shardq8.quantize(state[name], variant.code_book, **options)
                    state[name] = shardq8.dequantize(packed)

    if variant.code_book:
        optimizer.register_step_post_hook(round_the_state)
    return optimizer


def final_loss(case: Case) -> float:
    torch.manual_seed(0)
    variant = VARIANTS[case.variant]
    task = tasks.language_model(case.size, variant.stable_embedding)
    return tasks.train(task, _optimizer(variant, task, case.hyper), case.steps, 0, 1)[case.steps]


def _byte_entropy(text: str) -> float:
    counts = collections.Counter(text.encode())
    total = counts.total()
    return -sum(count * math.log(count / total) for count in counts.values()) / total


def _table(losses: dict[Variant, list[float]], limit: float) -> str:
    rows = [["state", "unstable runs", "perplexity of the others: median", "best", "worst", "gap"]]
    for name, variant in VARIANTS.items():
        exact = losses[Variant(None, stable_embedding=variant.stable_embedding)]
        stable = [math.exp(loss) for loss in losses[variant] if loss < limit]
        pairs = zip(losses[variant], exact, strict=True)
        gaps = [abs(ours - theirs) for ours, theirs in pairs if ours < limit and theirs < limit]
        row = [name, f"{len(exact) - len(stable)} of {len(exact)}"]
        row += [f"{pick(stable):.2f}" if stable else "" for pick in (statistics.median, min, max)]
        rows.append([*row, f"{statistics.median(gaps):.4f}" if gaps and variant.code_book else ""])
    return format_table(rows)


def _betas(text: str) -> tuple[float, float]:
    first, second = map(float, text.split(","))
    return first, second


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=positive, default=600)
    parser.add_argument("--lr", type=float, nargs="+", default=[3e-3, 1e-2, 3e-2])
    parser.add_argument("--eps", type=float, nargs="+", default=[1e-8, 1e-6])
    pairs = [(0.9, 0.999), (0.87, 0.99), (0.93, 0.95)]
    parser.add_argument("--betas", type=_betas, nargs="+", default=pairs, metavar="B1,B2")
    tasks.Size.add_flags(parser)
    sweep.add_flags(parser)
    args = parser.parse_args()
    grid = itertools.product(args.lr, args.eps, args.betas)
    settings = [{"lr": lr, "eps": eps, "betas": betas} for lr, eps, betas in grid]
    size = tasks.Size.of(args, parser)
    try:
        for hyper in settings:
            torch.optim.AdamW([torch.zeros(())], **hyper)
    except ValueError as error:
        parser.error(str(error))
    guessing = _byte_entropy(tasks.corpus(args.text))
    cases = [Case(name, hyper, args.steps, size) for name in VARIANTS for hyper in settings]
    losses: dict[Variant, list[float]] = collections.defaultdict(list)
    for case, loss in zip(cases, sweep.run(final_loss, cases, args), strict=True):
        losses[VARIANTS[case.variant]].append(loss)
    print(f"A run is unstable if it ends no better than byte frequencies: {math.exp(guessing):.1f}")
    print("The gap is the median distance from the loss of the same run with fp32 state.")
    print(_table(losses, guessing))


if __name__ == "__main__":
    main()
