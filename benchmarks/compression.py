"""What compressed traffic does to training.

python -m benchmarks.compression error   # of AdamW's update, from the coding of the gradients
python -m benchmarks.compression loss    # at the end of training, against uncompressed stage 2
"""

import argparse
import itertools
import os
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

import shardq8
from benchmarks import batches, contenders, measure, sweep, tasks, update_error
from benchmarks.flags import positive
from shardq8._text import format_table
from tests import ranks

BASELINE = "stage 2"


class Plan(NamedTuple):
    recorded_steps: int
    stride: int
    steps: int
    seeds: int


PLANS = {"lm": Plan(300, 1, 300, 5), "distilgpt2": Plan(60, 128, 16, 1)}


class Case(NamedTuple):
    task: str
    contender: str
    ranks: int
    seed: int
    steps: int
    node_size: int


class Recording(NamedTuple):
    task: str
    steps: int
    entrants: list[tuple[str, int]]
    node_size: int


def _in_nodes(node_size: int, function: Callable[..., Any], *args: object) -> Any:
    """Calls the function as if torchrun had started this rank in a node of so many."""
    os.environ["GROUP_RANK"] = str(dist.get_rank() // node_size)
    return function(*args)


def _preload(task: str) -> None:
    """Each rank of each run would otherwise take seconds to import transformers."""
    if task == "distilgpt2":
        modules = ["tests.preloaded", "transformers.models.gpt2.modeling_gpt2"]
        ranks.CONTEXT.set_forkserver_preload(modules)


def _entrants(args: argparse.Namespace, *peers: str) -> list[tuple[str, int]]:
    names = args.contenders or ("compress", "compress, shard_size=2", *peers)
    return [pair for pair in itertools.product(names, args.ranks) if contenders.runs_on(*pair)]


def update_errors(case: Recording) -> list[list[float]]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "gradients.pt")
        update_error.record(case.task, case.steps, PLANS[case.task].stride, path)
        errors = case.node_size, update_error.errors
        return [
            ranks.run(_in_nodes, size, *errors, name, path, timeout=900)[0]
            for name, size in case.entrants
        ]


def _error(args: argparse.Namespace) -> str:
    entrants = _entrants(args, "bf16_compress_hook")
    cases = [
        Recording(task, args.steps or PLANS[task].recorded_steps, entrants, args.node_size)
        for task in args.tasks
    ]
    rows = [["task", "contender", "ranks", "steps", "overall", "rare rows", "late", "late, rare"]]
    for case, found in zip(cases, sweep.run(update_errors, cases, args), strict=True):
        for (name, size), errors in zip(entrants, found, strict=True):
            rows.append([case.task, name, size, case.steps, *(f"{e:.2%}" for e in errors)])
    return (
        "Relative L2 error of AdamW's update. A rare row of the embedding is looked up in at most\n"
        "a tenth of the steps. Late is the second half of the steps.\n"
        + format_table(rows, text_columns=2)
    )


def _train(case: Case) -> float:
    """The final loss on this rank's part of the held-out text."""
    task = batches.make_task(case.task, case.seed)
    # Under DDP too, so that only the wire differs.
    optimizer = shardq8.AdamW8bit(task.model.parameters(), **task.hyper)
    exact_steps = max(case.steps // 10, 2)  # as torch advises for PowerSGD
    model = contenders.wrap(case.contender, batches.BatchLoss(task), optimizer, exact_steps)
    with batches.part(dist.get_rank(), case.ranks):
        curve = tasks.train(task._replace(batch_loss=model), optimizer, case.steps, case.seed, 1)
    return curve[case.steps]


def final_loss(case: Case) -> float:
    _preload(case.task)
    timeout = 600 + 10 * case.steps
    return statistics.fmean(
        ranks.run(_in_nodes, case.ranks, case.node_size, _train, case, timeout=timeout)
    )


def _loss(args: argparse.Namespace) -> str:
    # Every number of ranks sees the same batches, so one baseline serves them all.
    entrants = dict.fromkeys([(BASELINE, 2), (BASELINE, 4), *_entrants(args)])
    if not args.contenders:
        entrants["PowerSGD", 2] = None  # it is linear, so more ranks would give the same result
    cases = [
        Case(task, name, size, seed, args.steps or PLANS[task].steps, args.node_size)
        for task in sorted(args.tasks)  # distilgpt2 first: only the first run can preload
        for seed in range(args.seeds or PLANS[task].seeds)
        for name, size in entrants
    ]
    found = dict(zip(cases, sweep.run(final_loss, cases, args), strict=True))

    def losses(*key: object) -> torch.Tensor:
        return torch.tensor([found[c] for c in found if c[:3] == key], dtype=torch.float64)

    rows = [["task", "contender", "ranks", "steps", "seeds", "loss", "difference", "largest"]]
    for task, name, size, _, steps, _ in (case for case in cases if case.seed == 0):
        final = losses(task, name, size)
        gaps = final - losses(task, BASELINE, 2)
        error = f" ± {gaps.std() / len(gaps) ** 0.5:.5f}" if len(gaps) > 1 else ""
        against = [f"{gaps.mean():+.5f}{error}", f"{gaps.abs().max():.5f}"]
        if name == BASELINE:
            name, against = (name, ["", ""]) if size == 2 else (f"{name} (control)", against)
        rows.append([task, name, size, steps, len(final), f"{final.mean():.4f}", *against])
    return (
        "Final held-out loss. The difference from stage 2 on 2 ranks is taken seed by seed, with\n"
        "its standard error. The control differs from that only in the order of its fp32 sums.\n"
        + format_table(rows, text_columns=2)
    )


def main() -> None:
    parts = {"error": _error, "loss": _loss}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--tasks", nargs="+", choices=PLANS, default=list(PLANS))
    parser.add_argument("--ranks", type=int, nargs="+", choices=(2, 4), default=[2, 4])
    parser.add_argument("--node-size", type=positive, default=4, help="the ranks in each node")
    parser.add_argument("--contenders", nargs="+", choices=contenders.NAMES)
    parser.add_argument("--steps", type=positive, help="in place of each task's own number")
    parser.add_argument("--seeds", type=positive, help="likewise, for loss")
    sweep.add_flags(parser)
    parser.set_defaults(jobs=1)  # each run has several processes already
    args = parser.parse_args()
    print(f"{measure.machine()}\n{parts[args.part](args)}")


if __name__ == "__main__":
    from benchmarks import compression  # under this name the ranks can import its functions

    compression.main()
