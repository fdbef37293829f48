"""Compares a step's traffic, peak memory and time with DDP, ZeRO and DeepSpeed, on gloo."""

import argparse
import contextlib
import statistics
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer, _apply_optimizer_in_backward
from torch.nn.parallel import DistributedDataParallel

import shardq8
from benchmarks import measure
from benchmarks.flags import writable
from shardq8._text import format_table
from shardq8.cli.estimate import FORMULAS, STATE_BYTES
from tests import ranks

WIDTH = 1024
BUCKET_BYTES = 25 * 2**20
OURS = {
    "stage 1": {"stage": 1},
    "stage 2": {"stage": 2},
    "stage 2, in backward": {"stage": 2, "step_in_backward": True},
    "stage 2, compress": {"stage": 2, "compress": True},
    "stage 3": {"stage": 3},
}
CONTENDERS = (
    "DDP",
    "DDP, in backward",
    "ZeroRedundancyOptimizer",
    "DeepSpeed ZeRO-2",
    "FSDP2",
    *OURS,
)


def stack(layers: int, width: int = WIDTH) -> nn.Module:
    return nn.Sequential(*[nn.Linear(width, width, bias=False) for _ in range(layers)])


def fully_sharded(module: nn.Sequential) -> nn.Module:
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for part in (*module, module):
        fully_shard(part, mesh=mesh)
    return module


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
    optimizer = torch.optim.AdamW(module.parameters(), fused=True)
    if contender.startswith("DeepSpeed"):
        from tests.optim.placement.deepspeed_on_cpu import engine_for

        buckets = dict.fromkeys(("reduce_bucket_size", "allgather_bucket_size"), BUCKET_BYTES // 4)
        engine = engine_for(module, optimizer, {"zero_optimization": {"stage": 2, **buckets}})
        return lambda: (engine.backward(engine(inputs).sum()), engine.step())
    if contender == "FSDP2":
        model = fully_sharded(module)
        optimizer = torch.optim.AdamW(module.parameters(), fused=True)
    elif contender in OURS:
        model, optimizer = shardq8.shard(module, optimizer, **OURS[contender])
    else:
        model = DistributedDataParallel(module, gradient_as_bucket_view=True)
        if contender == "DDP, in backward":
            return torch_in_backward(model, inputs)
        if contender != "DDP":
            optimizer = ZeroRedundancyOptimizer(module.parameters(), torch.optim.AdamW, fused=True)
    return lambda: (model(inputs).sum().backward(), optimizer.step(), optimizer.zero_grad())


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
    step = _stepper(contender, stack(layers))
    for _ in range(3):
        step()
    sent = measure.bytes_written()
    times = [measure.seconds(lambda: (step(), dist.barrier())) for _ in range(steps)]
    return times, (measure.bytes_written() - sent) / steps


def plot(found: dict[str, tuple[float, float]], title: str, path: Path) -> None:
    """`found` has each contender's peak and sent bytes per parameter."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.8), layout="constrained")
    labels = [f"shardq8 {name}" if name in OURS else name for name in found]
    colors = ["C0" if name in OURS else "0.7" for name in found]
    panels = figure.subplots(1, 2, sharey=True)
    headings = "Peak memory of a rank", "Sent by a rank in a step"
    for axes, heading, values in zip(
        panels, headings, zip(*found.values(), strict=True), strict=True
    ):
        axes.bar_label(axes.barh(labels, values, color=colors), fmt="%.1f", padding=3)
        axes.set(title=heading, xlabel="bytes per parameter", xlim=(0, 1.12 * max(values)))
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.suptitle(title, fontsize="medium")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4])
    parser.add_argument("--layers", type=int, default=64, help="of 2^20 parameters each")
    parser.add_argument("--steps", type=int, default=7)
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument("--plot", type=writable, help="a picture, for the last of --ranks")
    args = parser.parse_args()
    parameters = args.layers * WIDTH**2
    print(f"{measure.machine()}, {parameters / 1e6:.0f}M fp32 parameters, one thread per rank")
    rows = [
        ["contender", "ranks", "step ms", "sent B/param", "peak B/param", "formula", "+2 buckets"]
    ]
    found = {}
    for size in args.ranks:
        for name in args.contenders:
            timed = ranks.run(time_and_traffic, size, name, args.layers, args.steps, timeout=900)
            peak = max(ranks.run(peak_bytes, size, name, args.layers, timeout=900)) / parameters
            sent = statistics.mean(sent for _, sent in timed) / parameters
            bounds = ["", ""]
            found[name] = peak, sent
            if name in OURS and name in FORMULAS:
                formula = FORMULAS[name](4, STATE_BYTES["lattice"], size)
                bounds = [f"{formula:.2f}", f"{formula + 2 * BUCKET_BYTES / parameters:.2f}"]
            step = f"{statistics.median(timed[0][0]) * 1e3:.0f}"
            rows.append([name, size, step, f"{sent:.3f}", f"{peak:.2f}", *bounds])
    print(format_table(rows))
    if args.plot:
        found.pop("DDP, in backward", None)  # its figures are DDP's
        title = f"AdamW, {parameters / 1e6:.0f}M fp32 parameters, {size} CPU ranks over gloo"
        plot(found, title, args.plot)


if __name__ == "__main__":
    from benchmarks import sharding  # under this name the ranks can import its functions

    sharding.main()
