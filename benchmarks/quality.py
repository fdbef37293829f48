"""Trains with fp32 and with quantized state, on the same hyperparameters and seeds."""

import argparse
import functools
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

import shardq8
from benchmarks import sweep, tasks
from benchmarks.flags import positive, writable
from shardq8._text import format_table

# Each with its line in the plot. The last is lattice without stochastic rounding of 16-bit weights.
STATES = {
    "fp32": "k-",
    "lattice": "C0--",
    "dynamic": "C1-.",
    "bitsandbytes": "C2:",
    "lattice4": "C4--",
    "torchao-4bit": "C5:",
    "nearest": "C3:",
}


class Plan(NamedTuple):
    make: Callable[[tasks.Size], tasks.Task]
    title: str
    steps: int
    points: int
    seeds: int


_fp32, _bf16 = (functools.partial(tasks.fine_tune, dtype=d) for d in (torch.float, torch.bfloat16))
PLANS = {
    "lm": Plan(tasks.language_model, "Language model from scratch", 5000, 20, 5),
    "distilgpt2": Plan(_fp32, "distilgpt2, fine-tuned", 100, 5, 3),
    "distilgpt2-bf16": Plan(_bf16, "distilgpt2 with bf16 weights", 100, 5, 3),
    "digits": Plan(tasks.digits, "Digits, SGD with momentum", 1000, 20, 5),
}


class Case(NamedTuple):
    task: str
    state: str
    seed: int
    steps: int
    size: tasks.Size


class Curves(NamedTuple):
    steps: list[int]
    losses: dict[str, Tensor]
    """For each state, a row per seed."""


def _in_fp32(task: tasks.Task) -> Optimizer:
    """On bf16 weights torch would keep bf16 state, so those get fp32 master weights."""
    make = functools.partial(getattr(torch.optim, task.rule), **task.hyper, fused=True)
    weights = list(task.model.parameters())
    if weights[0].dtype == torch.float32:
        return make(weights)
    pairs = [(weight, weight.detach().float()) for weight in weights]

    def copy_gradients(*_: object) -> None:
        for weight, master in pairs:
            master.grad = weight.grad.float()

    def copy_weights(*_: object) -> None:
        for weight, master in pairs:
            weight.detach().copy_(master)

    optimizer = make([master for _, master in pairs])
    optimizer.register_step_pre_hook(copy_gradients)
    optimizer.register_step_post_hook(copy_weights)
    return optimizer


def _optimizer(state: str, task: tasks.Task) -> Optimizer:
    if state == "fp32":
        return _in_fp32(task)
    name, params = f"{task.rule}8bit", task.model.parameters()
    if state == "bitsandbytes":
        import bitsandbytes

        return getattr(bitsandbytes.optim, name)(params, **task.hyper)
    if state == "torchao-4bit":
        import torchao.optim

        torch.compiler.set_stance("force_eager")  # it would compile for every shape
        return torchao.optim.AdamW4bit(params, **task.hyper)
    options = {"stochastic_rounding": False} if state == "nearest" else {"codec": state}
    return getattr(shardq8, name)(params, **task.hyper, **options)


def curve(case: Case) -> dict[int, float]:
    torch.manual_seed(case.seed)
    plan = PLANS[case.task]
    task = plan.make(case.size)
    return tasks.train(task, _optimizer(case.state, task), case.steps, case.seed, plan.points)


def _against(final: Tensor, exact: Tensor) -> list[str]:
    gaps = final - exact
    error = f" ± {gaps.std() / len(gaps) ** 0.5:.4f}" if len(gaps) > 1 else ""
    within = "yes" if exact.min() <= final.mean() <= exact.max() else "NO"
    return [f"{gaps.mean():+.4f}{error}", within if len(exact) >= 3 else "too few seeds"]


def _table(results: dict[str, Curves]) -> str:
    rows = [["task", "state", "mean", "lowest", "highest", "minus fp32", "mean in fp32's range"]]
    for name, (_, losses) in results.items():
        exact = losses["fp32"][:, -1]
        for state, curves in losses.items():
            final = curves[:, -1]
            row = [name, state, *(f"{x:.4f}" for x in (final.mean(), final.min(), final.max()))]
            rows.append(row + (["", ""] if state == "fp32" else _against(final, exact)))
    return format_table(rows, text_columns=2)


def _plot(results: dict[str, Curves], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(3 * len(results) + 0.5, 5.2), layout="constrained")
    panels = figure.subplots(2, len(results), sharex="col", squeeze=False)
    for (above, below), (name, (steps, losses)) in zip(panels.T, results.items(), strict=True):
        exact = losses["fp32"].mean(0)
        for state, curves in losses.items():
            above.plot(steps, curves.mean(0), STATES[state], label=state)
            below.plot(steps, curves.mean(0) - exact, STATES[state])
        bounds = (bound - exact for bound in losses["fp32"].aminmax(dim=0))
        below.fill_between(steps, *bounds, color="0.88", linewidth=0, label="range of fp32's seeds")
        above.set_title(PLANS[name].title, fontsize=11)
        below.set_xlabel("step")
    panels[0, 0].set_ylabel("mean held-out loss")
    panels[1, 0].set_ylabel("minus fp32's mean")
    handles = [each for axes in panels[:, 0] for each in axes.get_legend_handles_labels()[0]]
    figure.legend(handles=handles, loc="outside lower center", ncols=5, frameon=False)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=PLANS, default=list(PLANS))
    parser.add_argument("--states", nargs="+", choices=STATES, default=list(STATES)[:4])
    parser.add_argument("--seeds", type=positive, help="in place of each task's own number")
    parser.add_argument("--steps", type=positive, help="likewise")
    parser.add_argument("--plot", type=writable)
    tasks.Size.add_flags(parser)
    sweep.add_flags(parser)
    args = parser.parse_args()
    size = tasks.Size.of(args, parser)
    if "digits" in args.tasks and {"lattice4", "torchao-4bit"} & set(args.states):
        parser.error("the 4-bit states are for AdamW: give --tasks without digits")
    states = dict.fromkeys(["fp32", *args.states])
    cases = [
        Case(name, state, seed, args.steps or PLANS[name].steps, size)
        for name in dict.fromkeys(args.tasks)
        for seed, state in itertools.product(range(args.seeds or PLANS[name].seeds), states)
    ]
    curves = dict(zip(cases, sweep.run(curve, cases, args), strict=True))

    def losses(name: str, state: str) -> Tensor:
        rows = [list(found.values()) for case, found in curves.items() if case[:2] == (name, state)]
        return torch.tensor(rows, dtype=torch.float64)

    steps = {case.task: list(map(int, found)) for case, found in curves.items()}
    results = {name: Curves(steps[name], {s: losses(name, s) for s in states}) for name in steps}
    print("Final held-out loss. The difference is taken seed by seed, with its standard error.")
    print(_table(results))
    if args.plot:
        _plot(results, args.plot)


if __name__ == "__main__":
    main()
