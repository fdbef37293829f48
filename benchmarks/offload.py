"""What `offload=True` and `offload="all"` take of the card, the host and the time.

peaks     counts the bytes for Llama's shapes in bf16 on a hollow pretend GPU
resident  measures a CPU rank's resident memory, beside DeepSpeed's and FSDP2's offload
overlap   times how much of the CPU's step `overlap_step` hides behind a forward pass that sleeps
time      trains the largest model that this machine's GPU and host take in the time given
"""

import argparse
import functools
import gc
import logging
import os
import statistics
import time
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

import shardq8
from benchmarks import host_cost, measure, memory, shapes
from benchmarks.flags import positive
from shardq8._text import format_bytes, format_table
from shardq8.cli.estimate import STATE_BYTES
from shardq8.parallel import host
from tests import pretend_gpu, ranks
from tests.pretend_gpu import hollow_host

LLAMAS = {"7B": shapes.llama_7b(), "70B": shapes.llama_70b()}
BLOCKS_IN_FLIGHT = 4
"""One block's weights and gradients, the next one's weights, and the last one's gradients."""


def peaks(
    layers: list[shapes.Shapes], offload: bool | str, passes: int = 1, master_weights: bool = False
) -> dict[str, float]:
    """Counts bytes under `ranks.run_hollow`. The host's tensors are never touched, so any fit."""
    logging.getLogger("shardq8").setLevel(logging.WARNING)
    module = host_cost.hollow_model(layers, torch.bfloat16)
    sizes = [sum(param.nbytes for param in layer.parameters()) for layer in module]
    count = sum(param.numel() for param in module.parameters())
    with hollow_host.untouched():
        optimizer = torch.optim.AdamW(module.parameters())
        options: dict[str, Any] = {"offload": offload, "master_weights": master_weights}
        model, _ = shardq8.shard(module, optimizer, 3, **options)
        inputs = torch.empty((), device="cuda", requires_grad=True)
        for _ in range(2):
            with pretend_gpu.watch() as seen:
                for _ in range(passes):
                    model(inputs).backward(inputs.detach())
                optimizer.step()
                optimizer.zero_grad()
    state, ranks_count = shardq8.state_size(optimizer), dist.get_world_size()
    is_all = offload == "all"
    each_weight = 4 + STATE_BYTES["lattice"] + 2 * master_weights * min(passes, 2)
    return {
        "card": seen.peak_bytes[0],
        "blocks": BLOCKS_IN_FLIGHT * max(sizes),
        "host": seen.peak_pinned_bytes + state.bytes * is_all,
        "formula": each_weight * count / ranks_count if is_all else state.codes,
        "waits": seen.waits.total(),
    }


def _print_peaks(args: argparse.Namespace) -> None:
    rows = [["model", "offload", "ranks", "card", "over 4 blocks", "host", "over formula", "waits"]]
    recipe = args.micro_batches, args.master_weights
    for name, layers in LLAMAS.items():
        for offload in ("all", True):
            for size in args.ranks or [1, 8]:
                found = ranks.run_hollow(peaks, size, layers, offload, *recipe)
                card, blocks, on_host, formula, waits = found.values()
                on_card = [format_bytes(card), f"{card / blocks:.2f}" if offload == "all" else ""]
                rows.append(
                    [
                        name,
                        offload,
                        size,
                        *on_card,
                        format_bytes(on_host),
                        f"{on_host / formula:.3f}",
                        waits,
                    ]
                )
    print(format_table(rows, text_columns=2))


def _ours(module: nn.Module) -> Callable[[torch.Tensor], object]:
    model, optimizer = shardq8.shard(
        module, torch.optim.AdamW(module.parameters()), 3, offload="all"
    )
    return lambda x: (model(x).sum().backward(), optimizer.step(), optimizer.zero_grad())


def _fsdp2(module: nn.Sequential) -> Callable[[torch.Tensor], object]:
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for each in (*module, module):
        fully_shard(each, mesh=mesh, offload_policy=CPUOffloadPolicy(pin_memory=False))
    optimizer = torch.optim.AdamW(module.parameters(), fused=True)
    return lambda x: (module(x).sum().backward(), optimizer.step(), optimizer.zero_grad())


def _deepspeed(module: nn.Sequential) -> Callable[[torch.Tensor], object]:
    """With torch's AdamW in place of CPUAdam, which has the same state and is slow to build."""
    from tests.optim.placement.deepspeed_on_cpu import engine_for

    limits = ("reduce_bucket_size", "stage3_prefetch_bucket_size", "sub_group_size")
    limits += ("stage3_max_live_parameters", "stage3_max_reuse_distance")
    zero = {"stage": 3, **dict.fromkeys(limits, 2 * memory.WIDTH**2)}
    zero |= {name: {"device": "cpu"} for name in ("offload_param", "offload_optimizer")}
    config = {"zero_optimization": zero, "zero_force_ds_cpu_optimizer": False}
    config["bf16"] = {"enabled": module[0].weight.dtype == torch.bfloat16}
    engine = engine_for(module, torch.optim.AdamW(module.parameters(), fused=True), config)
    return lambda x: (engine.backward(engine(x).sum()), engine.step())


PEERS = {'offload="all"': _ours, "FSDP2 offload": _fsdp2, "ZeRO-3 offload": _deepspeed}


def resident(name: str, dtype: torch.dtype) -> float:
    """Returns a rank's bytes per parameter, measured as in benchmarks/memory.py."""
    logging.getLogger("shardq8").setLevel(logging.WARNING)

    def stepper(module: nn.Module) -> Callable[[], object]:
        return functools.partial(PEERS[name](module), torch.randn(2, memory.WIDTH, dtype=dtype))

    gc.freeze()
    measure.return_freed_memory()
    return memory.growth_per_parameter(stepper, dtype)


def _print_resident(args: argparse.Namespace) -> None:
    rows = [["setting", "weights", "ranks", "bytes per parameter, all ranks"]]
    for size in args.ranks or [1, 2]:
        for label, dtype in memory.DTYPES.items():
            for name in PEERS:
                found = ranks.run(resident, size, name, dtype, timeout=900)
                rows.append([name, label, size, f"{sum(found):.2f}"])
    print(f"{measure.machine()}\n{format_table(rows, text_columns=2)}")


class _SleepingJob:
    """Has 32 blocks, and weights outside them, in Llama-7B's proportions. Only the step is real."""

    BLOCKS = 32

    def __init__(self, width: int) -> None:
        ends = host_cost.hollow_model([[(13 * width // 10, width)]], torch.bfloat16)
        blocks = host_cost.hollow_model([[(width, width)]] * self.BLOCKS, torch.bfloat16)
        self.module = nn.Sequential(OrderedDict(ends=ends, blocks=blocks))
        self.optimizer = torch.optim.AdamW(self.module.parameters())
        self.inputs = torch.empty((), device="cuda", requires_grad=True)
        self._forward_seconds = 0.0
        for block in blocks:
            block.register_forward_pre_hook(self._sleep)
        self._shard(overlap_step=False)
        self.model(self.inputs).backward(self.inputs.detach())
        with torch.no_grad():  # a hollow GPU copies nothing, so these values stay
            for param in self.module.parameters():
                for tensor in (param, param.grad):
                    tensor.to_local().uniform_(-0.02, 0.02)  # type: ignore[union-attr]

    def _sleep(self, *_: object) -> None:
        time.sleep(self._forward_seconds / self.BLOCKS)

    def _shard(self, overlap_step: bool) -> None:
        options: dict[str, Any] = {"offload": "all", "overlap_step": overlap_step}
        self.model, _ = shardq8.shard(self.module, self.optimizer, 3, blocks="blocks.*", **options)

    def seconds(self, forward_seconds: float, overlap_step: bool) -> tuple[float, float]:
        """Returns the time in `step()`, and the time from there to the end of the forward pass."""
        self._shard(overlap_step)
        self._step_and_pass(0)  # the first step after `shard` makes the plan
        return self._step_and_pass(forward_seconds)

    def _step_and_pass(self, forward_seconds: float) -> tuple[float, float]:
        self._forward_seconds = forward_seconds
        start = time.perf_counter()
        self.optimizer.step()
        stepped = time.perf_counter()
        self.optimizer.zero_grad()
        outputs = self.model(self.inputs)
        end = time.perf_counter()
        outputs.backward(self.inputs.detach())
        return stepped - start, end - stepped


def overlaps(width: int, rounds: int) -> list[list[object]]:
    """Returns a row of the table for each length of the forward pass. The settings take turns."""
    logging.getLogger("shardq8").setLevel(logging.WARNING)
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    # As in a user's job. Ranks of tests have a policy under which a thread that wakes must queue.
    os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
    job, rows = _SleepingJob(width), []
    usual_step = min(job.seconds(0, overlap_step=False)[0] for _ in range(3))
    for ratio in (0.5, 1, 2):
        found = []
        for _ in range(rounds):
            step, forward = job.seconds(ratio * usual_step, overlap_step=False)
            found.append((step, forward, sum(job.seconds(ratio * usual_step, overlap_step=True))))
        step, forward, together = map(statistics.median, zip(*found, strict=True))
        hidden = (step + forward - together) / min(step, forward)
        rows.append([*(f"{1e3 * each:.0f}" for each in (step, forward, together)), f"{hidden:.0%}"])
    return rows


def print_overlaps(args: argparse.Namespace) -> None:
    rows = [["step, ms", "forward, ms", "both with overlap_step, ms", "hidden of the shorter"]]
    rows += ranks.run_hollow(overlaps, 1, args.width or 4096, args.rounds, timed=True)
    threads = len(os.sched_getaffinity(0))
    print(f"{measure.machine()}, {threads} threads\n{format_table(rows, text_columns=0)}")


def times(
    offload: bool | str, overlap_step: bool, width: int, most_parameters: int
) -> list[object]:
    """Trains square bf16 layers on one GPU, with clipping, and returns a row of the table."""
    logging.getLogger("shardq8").setLevel(logging.WARNING)
    torch.cuda.set_device(device := ranks.device())
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    card = torch.cuda.get_device_properties(device).total_memory
    room = (
        host.memory_bytes() // 9 if offload == "all" else min(card // 5, host.memory_bytes() // 4)
    )
    depth = max(min(room, most_parameters) // width**2, 2)
    with torch.device("meta"):
        module = nn.Sequential(
            *(nn.Linear(width, width, False, dtype=torch.bfloat16) for _ in range(depth))
        )
    optimizer = torch.optim.AdamW(module.parameters())
    options: dict[str, Any] = {"offload": offload, "overlap_step": overlap_step}
    model, _ = shardq8.shard(module, optimizer, 3, device_ids=[device], **options)
    inputs = torch.randn(width // 2, width, dtype=torch.bfloat16, device=device)
    phases = (
        lambda: model(inputs).sum().backward(),
        lambda: (optimizer.clip_grad_norm_(1.0), optimizer.step(), optimizer.zero_grad()),
    )
    rounds = []
    for _ in range(4):
        torch.cuda.reset_peak_memory_stats(device)
        seconds = [measure.seconds(phase, device) for phase in phases]
        rounds.append([*seconds, sum(seconds)])
    medians = (f"{1e3 * statistics.median(each):.0f}" for each in zip(*rounds[1:], strict=True))
    return [
        f"{offload}{', overlap_step' * overlap_step}",
        f"{depth * width**2:,}",
        format_bytes(torch.cuda.max_memory_allocated()),
        *medians,
        measure.machine(device),
    ]


def print_times(args: argparse.Namespace) -> None:
    most = int(args.seconds * 1e8)  # pinning and four steps take about so long
    phases = ["passes, ms", "clip and step, ms", "in all, ms"]
    rows = [["offload", "parameters", "card", *phases, "machine"]]
    for setting in ((True, False), ("all", False), ("all", True)):
        arguments = *setting, args.width or 8192, most
        rows += ranks.run(times, 1, *arguments, transport="nccl", timeout=600)
    print(format_table(rows))


def main() -> None:
    parts = {"peaks": _print_peaks, "resident": _print_resident, "time": print_times}
    parts["overlap"] = print_overlaps
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("part", choices=parts)
    parser.add_argument("--ranks", type=positive, nargs="+", help="for peaks and resident")
    parser.add_argument("--width", type=positive, help="for time (8192) and overlap (4096)")
    parser.add_argument("--rounds", type=positive, default=3, help="for overlap")
    parser.add_argument("--micro-batches", type=positive, default=1, help="for peaks")
    parser.add_argument("--master-weights", action="store_true", help="for peaks")
    parser.add_argument("--seconds", type=float, default=30, help="for each setting of time")
    args = parser.parse_args()
    parts[args.part](args)


if __name__ == "__main__":
    from benchmarks.offload import main as importable  # so that the ranks can find its functions

    importable()
