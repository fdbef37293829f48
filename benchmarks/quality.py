"""Trains with fp32 and with 8-bit state, on the same hyperparameters and seeds."""

import argparse
import json
import statistics
import sys
from pathlib import Path
from typing import Any

import torch

import shardq8
from benchmarks import tasks
from shardq8._text import format_table

STATES = ("fp32", "lattice", "dynamic", "bitsandbytes")
# Each task's steps, and the points on its curve.
TASKS = {"lm": (5000, 20), "digits": (1000, 20), "distilgpt2": (20, 2), "distilgpt2-bf16": (20, 2)}


def _task(name: str, width: int) -> tasks.Task:
    if name.startswith("distilgpt2"):
        return tasks.fine_tune(torch.bfloat16 if name.endswith("bf16") else torch.float32)
    return tasks.language_model(width) if name == "lm" else tasks.digits()


def _optimizer(state: str, task: tasks.Task) -> torch.optim.Optimizer:
    params = task.model.parameters()
    if state == "fp32":
        return getattr(torch.optim, task.rule)(params, **task.hyper, fused=True)
    if state == "bitsandbytes":
        import bitsandbytes

        return getattr(bitsandbytes.optim, f"{task.rule}8bit")(params, **task.hyper)
    return getattr(shardq8, f"{task.rule}8bit")(params, **task.hyper, codec=state)


def _run(args: argparse.Namespace, name: str, state: str, seed: int) -> dict[str, Any]:
    torch.manual_seed(seed)
    task, (steps, points) = _task(name, args.width), TASKS[name]
    curve = tasks.train(
        task, _optimizer(state, task), max(round(steps * args.scale), 1), seed, points
    )
    print(f"{name}, {state}, seed {seed}: {curve[max(curve)]:.4f}", file=sys.stderr, flush=True)
    return {"task": name, "state": state, "steps": list(curve), "losses": list(curve.values())}


def _table(runs: list[dict[str, Any]]) -> str:
    finals: dict[tuple[str, str], list[float]] = {}
    for run in runs:
        finals.setdefault((run["task"], run["state"]), []).append(run["losses"][-1])
    rows = [["task", "state", "mean", "lowest", "highest"]]
    for key, losses in finals.items():
        rows.append([*key, *(f"{f(losses):.4f}" for f in (statistics.fmean, min, max))])
    return format_table(rows, text_columns=2)


def plot(runs: list[dict[str, Any]], path: Path) -> None:
    from matplotlib.figure import Figure

    names = list(dict.fromkeys(run["task"] for run in runs))
    figure = Figure(figsize=(3.3 * len(names), 3.5), layout="constrained")
    panels = figure.subplots(1, len(names), squeeze=False)[0]
    for axes, name in zip(panels, names, strict=True):
        for state, dashes in zip(STATES, ("-", "--", "-.", ":"), strict=True):
            if chosen := [run for run in runs if (run["task"], run["state"]) == (name, state)]:
                steps, losses = chosen[0]["steps"], torch.tensor([run["losses"] for run in chosen])
                (line,) = axes.plot(steps, losses.mean(0), dashes, label=state)
                bounds = losses.amin(0), losses.amax(0)
                axes.fill_between(steps, *bounds, color=line.get_color(), alpha=0.12, linewidth=0)
        axes.set(title=name, xlabel="step")
    panels[0].set_ylabel("held-out loss: mean and range of the seeds")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--states", nargs="+", choices=STATES, default=STATES)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--scale", type=float, default=1, help="multiplies each task's steps")
    parser.add_argument("--width", type=int, default=64, help="of the language model")
    parser.add_argument("--json", type=Path)
    parser.add_argument("--plot", type=Path)
    args = parser.parse_args()
    cases = [(t, s, seed) for t in args.tasks for s in args.states for seed in range(args.seeds)]
    runs = [_run(args, *case) for case in cases]
    print(_table(runs))
    if args.json:
        args.json.write_text(json.dumps(runs))
    if args.plot:
        plot(runs, args.plot)


if __name__ == "__main__":
    main()
