"""Compares ways to clip gradients on a run with loss spikes, with torch's AdamW.

A step during backward cannot know the global norm yet. This asks what can stand in for it. A bad
batch repeats one common letter, as a corrupt document might.
"""

import argparse
import itertools
import statistics
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from benchmarks import sweep, tasks
from benchmarks.flags import positive
from shardq8._text import format_table

MAX_NORM = 1.0
PERIOD = 50
"""Steps from one spike to the next."""
WINDOW = 10
"""How many good batches, before a spike and after it, measure its harm."""
LETTERS = b"ainhrudcvwy"
BURSTS = {"none": 0, "single": 1, "three in a row": 3}

Clip = Callable[[list[nn.Parameter], list[Tensor]], object]
"""Takes the parameters, and the global norms up to this step's."""


def _by_norm(back: int) -> Clip:
    def clip(params: list[nn.Parameter], norms: list[Tensor]) -> None:
        if len(norms) > back:
            nn.utils.clip_grads_with_norm_(params, MAX_NORM, norms[-1 - back])

    return clip


def _by_value(limit: float) -> Clip:
    return lambda params, _: nn.utils.clip_grad_value_(params, limit)


def _by_each_tensors_norm(params: list[nn.Parameter], _: list[Tensor]) -> None:
    """Equal shares of the limit, which keep the global norm within it too."""
    for param in params:
        nn.utils.clip_grad_norm_(param, MAX_NORM / len(params) ** 0.5)


CLIPS: dict[str, Clip] = {
    "none": lambda *_: None,
    "global norm": _by_norm(0),
    "previous norm": _by_norm(1),
    "each tensor's norm": _by_each_tensors_norm,
    **{f"value {limit}": _by_value(limit) for limit in (1.0, 0.1, 0.01)},
}


class Case(NamedTuple):
    burst: str
    clip: str
    seed: int
    steps: int
    size: tasks.Size


def _is_bad(step: int, case: Case) -> bool:
    return step >= PERIOD and step % PERIOD < BURSTS[case.burst]


def run(case: Case) -> dict[str, float]:
    torch.manual_seed(case.seed)
    task = tasks.language_model(case.size)
    params = list(task.model.parameters())
    optimizer = torch.optim.AdamW(params, **task.hyper, fused=True)
    losses: list[float] = []
    norms: list[Tensor] = []

    def batch_loss(seed: int) -> Tensor:
        if _is_bad(len(losses), case):
            byte = LETTERS[(len(losses) // PERIOD + case.seed) % len(LETTERS)]
            loss = task.model(torch.full((1, case.size.length + 1), byte, device=case.size.device))
        else:
            loss = task.batch_loss(seed)
        losses.append(loss.item())
        return loss

    def clip(*_: object) -> None:
        norms.append(nn.utils.get_total_norm([param.grad for param in params]))
        CLIPS[case.clip](params, norms)

    optimizer.register_step_pre_hook(clip)
    curve = tasks.train(task._replace(batch_loss=batch_loss), optimizer, case.steps, case.seed, 1)
    length = BURSTS[case.burst]
    starts = range(PERIOD, len(norms) - length - WINDOW + 1, PERIOD)
    rises = [sum(losses[at + length :][:WINDOW]) - sum(losses[at - WINDOW : at]) for at in starts]
    return {
        "final": curve[case.steps],
        "rise": float(torch.tensor(rises).mean()) / WINDOW,
        "usual loss": statistics.median(losses),
        "spike's loss": float(torch.tensor([losses[at] for at in starts]).median()),
        "usual norm": float(torch.stack(norms).median()),
        "spike's norm": float(torch.tensor([float(norms[at]) for at in starts]).median()),
    }


def _table(results: dict[Case, dict[str, float]]) -> str:
    def column(burst: str, clip: str, name: str) -> list[float]:
        return [found[name] for case, found in results.items() if case[:2] == (burst, clip)]

    others = ("rise", "usual loss", "spike's loss", "usual norm", "spike's norm")
    rows = [["bad batches", "clipping", "final loss", "minus global norm's", *others]]
    for burst, clip in dict.fromkeys(case[:2] for case in results):
        final = torch.tensor(column(burst, clip, "final"))
        gaps = final - torch.tensor(column(burst, "global norm", "final"))
        error = f" ± {gaps.std() / len(gaps) ** 0.5:.3f}" if len(gaps) > 1 else ""
        gap = "" if clip == "global norm" else f"{gaps.mean():+.3f}{error}"
        means = [f"{statistics.fmean(column(burst, clip, name)):.2f}" for name in others]
        rows.append([burst, clip, f"{final.mean():.3f}", gap, *means])
    return format_table(rows, text_columns=2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bursts", nargs="+", choices=BURSTS, default=list(BURSTS))
    parser.add_argument("--clips", nargs="+", choices=CLIPS, default=list(CLIPS))
    parser.add_argument("--seeds", type=positive, default=3)
    parser.add_argument("--steps", type=positive, default=600)
    tasks.Size.add_flags(parser)
    sweep.add_flags(parser)
    args = parser.parse_args()
    size = tasks.Size.of(args, parser)
    if args.steps < (least := PERIOD + max(BURSTS.values()) + WINDOW):
        parser.error(f"--steps must be at least {least}, to take in the first spike")
    clips = dict.fromkeys(["global norm", *args.clips])
    settings = itertools.product(dict.fromkeys(args.bursts), clips, range(args.seeds))
    cases = [Case(*each, args.steps, size) for each in settings]
    results = dict(zip(cases, sweep.run(run, cases, args), strict=True))
    print("The final loss is held out. Its difference is taken seed by seed, with standard error.")
    print(f"The rise is the mean loss of {WINDOW} batches after a spike, minus that before it.")
    print(_table(results))


if __name__ == "__main__":
    main()
