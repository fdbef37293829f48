"""Compares a step's traffic, peak memory and time with DDP, ZeRO and DeepSpeed, on gloo."""

import argparse
import contextlib
import statistics
from collections.abc import Callable
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer, _apply_optimizer_in_backward
from torch.nn.parallel import DistributedDataParallel

import shardq8
from benchmarks import measure
from shardq8._text import format_table
from shardq8.cli.formulas import FORMULAS, STATE_BYTES
from tests import ranks

WIDTH = 1024
BUCKET_BYTES = 25 * 2**20
OURS = {
    "stage 1": {"stage": 1},
    "stage 2": {"stage": 2},
    "stage 2, in backward": {"stage": 2, "step_in_backward": True},
}
CONTENDERS = ("DDP", "DDP, in backward", "ZeroRedundancyOptimizer", "DeepSpeed ZeRO-2", *OURS)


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
    optimizer = torch.optim.AdamW(module.parameters(), fused=True)
    if contender.startswith("DeepSpeed"):
        from tests.engines.deepspeed_on_cpu import engine_for

        buckets = dict.fromkeys(("reduce_bucket_size", "allgather_bucket_size"), BUCKET_BYTES // 4)
        engine = engine_for(module, optimizer, {"zero_optimization": {"stage": 2, **buckets}})
        return lambda: (engine.backward(engine(inputs).sum()), engine.step())
    if contender in OURS:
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4])
    parser.add_argument("--layers", type=int, default=64, help="of 2^20 parameters each")
    parser.add_argument("--steps", type=int, default=7)
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    args = parser.parse_args()
    parameters = args.layers * WIDTH**2
    print(f"{measure.machine()}, {parameters / 1e6:.0f}M fp32 parameters, one thread per rank")
    rows = [
        ["contender", "ranks", "step ms", "sent B/param", "peak B/param", "formula", "+2 buckets"]
    ]
    for size in args.ranks:
        for name in args.contenders:
            timed = ranks.run(time_and_traffic, size, name, args.layers, args.steps, timeout=900)
            peak = max(ranks.run(peak_bytes, size, name, args.layers, timeout=900)) / parameters
            sent = statistics.mean(sent for _, sent in timed) / parameters
            bounds = ["", ""]
            if name in OURS:
                formula = FORMULAS[name](4, STATE_BYTES["lattice"], size)
                bounds = [f"{formula:.2f}", f"{formula + 2 * BUCKET_BYTES / parameters:.2f}"]
            step = f"{statistics.median(timed[0][0]) * 1e3:.0f}"
            rows.append([name, size, step, f"{sent:.3f}", f"{peak:.2f}", *bounds])
    print(format_table(rows))


if __name__ == "__main__":
    from benchmarks import sharding  # under this name the ranks can import its functions

    sharding.main()
