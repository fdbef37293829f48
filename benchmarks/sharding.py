"""Compares a step's traffic, peak memory and time with DDP, ZeRO and DeepSpeed, on gloo."""

import argparse
import contextlib
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.optim import _apply_optimizer_in_backward
from torch.nn.parallel import DistributedDataParallel

from benchmarks import measure, namespaces, step_time, sweep, trainers
from benchmarks.flags import positive, writable
from shardq8._text import format_table
from shardq8.cli.estimate import FORMULAS, STATE_BYTES
from tests import ranks

WIDTH = 1024
BUCKET_BYTES = trainers.DEFAULT_BUCKET_MB * 2**20
TORCH_IN_BACKWARD = "DDP, in backward"
CONTENDERS = (
    "DDP",
    TORCH_IN_BACKWARD,
    "ZeroRedundancyOptimizer",
    trainers.DEEPSPEED,
    "FSDP2",
    "stage 1",
    "stage 2",
    "stage 2, overlap",
    "stage 2, in backward",
    "stage 2, compress",
    "stage 3",
)


class Case(NamedTuple):
    name: str
    ranks: int
    layers: int
    steps: int


def stack(layers: int, width: int = WIDTH) -> nn.Module:
    return nn.Sequential(*[nn.Linear(width, width, bias=False) for _ in range(layers)])


class _NoStream(contextlib.nullcontext):
    def wait_stream(self, other: object) -> None:
        pass


def torch_in_backward(model: DistributedDataParallel, inputs: torch.Tensor) -> Callable[[], None]:
    """A step with torch's own optimizer-in-backward. Call it before the first forward pass."""
    _apply_optimizer_in_backward(torch.optim.AdamW, model.parameters(), {"fused": True})

    def step() -> None:
        # Under DDP it asks for an accelerator's streams, and so fails on a CPU as it stands.
        with (
            mock.patch.object(torch, "Stream", _NoStream),
            mock.patch.object(torch.accelerator, "current_stream", _NoStream),
        ):
            model(inputs).sum().backward()

    return step


def _stepper(contender: str, module: nn.Module) -> Callable[[], None]:
    inputs = torch.randn(4, module[0].in_features)
    if contender != TORCH_IN_BACKWARD:
        return trainers.stepper(contender, module, inputs)
    return torch_in_backward(DistributedDataParallel(module, gradient_as_bucket_view=True), inputs)


def _warm_up(contender: str) -> None:
    """Loads libraries and kernels, which are no part of the memory being measured."""
    _stepper(contender, stack(2, width=128))()


def peak_bytes(contender: str, layers: int) -> int:
    measure.return_freed_memory()
    _warm_up(contender)
    peak = measure.Peak()
    step = _stepper(contender, stack(layers))
    for _ in range(3):
        step()
    return peak.bytes()


def time_and_traffic(contender: str, layers: int, steps: int) -> tuple[list[float], float]:
    start_step = _stepper(contender, module := stack(layers))

    def whole_step() -> None:
        start_step()
        for param in module.parameters():
            param.detach()  # under overlap_step this waits, so no step's bytes count as another's
        dist.barrier()

    for _ in range(3):
        whole_step()
    sent = measure.bytes_written()
    times = [measure.seconds(whole_step) for _ in range(steps)]
    return times, (measure.bytes_written() - sent) / steps


def costs(case: Case) -> tuple[float, float, float]:
    """Returns a step's seconds over loopback, and a rank's peak and sent bytes per parameter."""
    name, size, layers, steps = case
    timed = ranks.run(time_and_traffic, size, name, layers, steps, timeout=900)
    peak = max(ranks.run(peak_bytes, size, name, layers, timeout=900))
    sent, parameters = statistics.mean(sent for _, sent in timed), layers * WIDTH**2
    return statistics.median(timed[0][0]), peak / parameters, sent / parameters


def plot(found: dict[str, tuple[float, float, float]], title: str, path: Path) -> None:
    """`found` has each contender's peak and sent bytes per parameter, and its time over DDP's."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10.5, 4.2), layout="constrained")
    labels = [f"shardq8 {name}" if name in trainers.OURS else name for name in found]
    colors = ["C0" if name in trainers.OURS else "0.7" for name in found]
    kinds = (
        ("Peak memory of a rank", "bytes per parameter", "%.1f"),
        ("Sent by a rank in a step", "bytes per parameter", "%.1f"),
        (f"Time of a step at {step_time.GIGABITS} Gbit/s", "relative to DDP", "%.2f"),
    )
    panels, columns = figure.subplots(1, 3, sharey=True), zip(*found.values(), strict=True)
    for axes, (heading, unit, form), values in zip(panels, kinds, columns, strict=True):
        axes.bar_label(axes.barh(labels, values, color=colors), fmt=form, padding=3)
        axes.set(title=heading, xlabel=unit, xlim=(0, 1.18 * max(values)))
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.suptitle(title, fontsize="medium")
    figure.savefig(path, dpi=110)


def _time_and_plot(found: dict[str, list[float]], args: argparse.Namespace) -> None:
    """The slow link gets a quarter of the model, since each of its steps takes so long."""
    size, layers = args.ranks[-1], -(-args.layers // 4)
    workload = step_time.slow_link_workload(size, layers, WIDTH)
    found.pop(TORCH_IN_BACKWARD, None)  # its figures are DDP's
    seconds = {name: step_time.measured(name, workload, args.steps) for name in found}
    ratios = {name: each / seconds["DDP"] for name, each in seconds.items()}
    rows = [[name, f"{1e3 * seconds[name]:.0f}", f"{ratios[name]:.3f}"] for name in found]
    print(format_table([["contender", "ms over slow links", "over DDP's"], *rows]))
    title = (
        f"AdamW, {args.layers * WIDTH**2 / 1e6:.0f}M fp32 parameters, {size} CPU ranks over gloo. "
        f"Times are for {layers * WIDTH**2 / 1e6:.0f}M, with passes that sleep for as long as "
        "DDP's traffic takes."
    )
    plot({name: (*found[name][1:], ratios[name]) for name in found}, title, args.plot)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=positive, nargs="+", default=[2, 4])
    parser.add_argument("--layers", type=positive, default=64, help="of 2^20 parameters each")
    parser.add_argument("--steps", type=positive, default=7)
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument("--plot", type=writable, help="a picture, for the last of --ranks")
    sweep.add_flags(parser)
    parser.set_defaults(jobs=1)  # two at a time would disturb each other's times
    args = parser.parse_args()
    if args.plot and not ("DDP" in args.contenders and args.ranks[-1] > 1):
        parser.error("the picture's times are relative to DDP's, on at least two ranks.")
    if args.plot and not namespaces.available():
        parser.error("the picture's times are over limited links, which need root and iproute2.")
    parameters = args.layers * WIDTH**2
    print(f"{measure.machine()}, {parameters / 1e6:.0f}M fp32 parameters, one thread per rank")
    rows = [
        ["contender", "ranks", "step ms", "sent B/param", "peak B/param", "formula", "+2 buckets"]
    ]
    cases = [Case(n, size, args.layers, args.steps) for size in args.ranks for n in args.contenders]
    found = {}
    for (name, size, *_), result in zip(cases, sweep.run(costs, cases, args), strict=True):
        seconds, peak, sent = found[name] = result
        bounds = ["", ""]
        if name in trainers.OURS and name in FORMULAS:
            formula = FORMULAS[name](4, STATE_BYTES["lattice"], size)
            bounds = [f"{formula:.2f}", f"{formula + 2 * BUCKET_BYTES / parameters:.2f}"]
        rows.append([name, size, f"{seconds * 1e3:.0f}", f"{sent:.3f}", f"{peak:.2f}", *bounds])
    print(format_table(rows), flush=True)
    if args.plot:
        _time_and_plot(found, args)


if __name__ == "__main__":
    from benchmarks import sharding  # under this name the ranks can import its functions

    sharding.main()
