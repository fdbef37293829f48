"""Times the CPU's step on bf16 weights beside DeepSpeed's CPUAdam on its fp32 master weights.

This is the step of a job that offloads everything. Each of the machine's instruction sets gets a
process, in which the contenders take turns. CPUAdam always uses the widest one.
"""

import argparse
import multiprocessing
import os
import statistics
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import torch
from torch import Tensor
from torch.optim import Optimizer

import shardq8
from benchmarks import measure
from benchmarks.flags import positive
from shardq8._text import format_table
from shardq8.kernels import compiler

BASELINE, FUSED = "CPUAdam, fp32", "torch fused, bf16"
OURS = {
    "default": {},
    "master_weights": {"master_weights": True},
    "lattice4": {"codec": "lattice4"},
}
_NARROWER = {"AVX512": ["AVX2", "portable"], "AVX2": ["portable"]}
_TENSORS = 16


def _parameters(weights: int, dtype: torch.dtype) -> list[Tensor]:
    params = []
    for _ in range(_TENSORS):
        params.append(torch.randn(weights // _TENSORS).to(dtype).requires_grad_())
        params[-1].grad = torch.randn(weights // _TENSORS).to(dtype)
    return params


def _contenders(args: argparse.Namespace) -> Iterator[tuple[str, Optimizer]]:
    options = {"lr": 1e-5, "weight_decay": 0.01}
    masters = _parameters(args.weights, torch.float32)
    if args.no_deepspeed:
        yield "torch fused, fp32", torch.optim.AdamW(masters, fused=True, **options)
    else:
        os.environ["DS_ACCELERATOR"] = "cpu"  # so that its build needs no CUDA toolkit
        from deepspeed.ops.adam import DeepSpeedCPUAdam

        yield BASELINE, DeepSpeedCPUAdam(masters, **options)
    params = _parameters(args.weights, torch.bfloat16)
    yield FUSED, torch.optim.AdamW(params, fused=True, **options)
    for name in args.settings:
        yield name, shardq8.AdamW8bit(params, backend="cpu", **options, **OURS[name])


def _bytes_moved(optimizer: Optimizer) -> int:
    """A step reads the gradients, and reads and writes the weights and the state."""
    state = (each for entry in optimizer.state.values() for each in entry.values())
    weights = sum(param.nbytes for param in optimizer.param_groups[0]["params"])
    return 3 * weights + 2 * sum(each.nbytes for each in state if torch.is_tensor(each))


def _time_step(optimizer: Optimizer) -> float:
    """Moves the gradients on first, since constant ones would keep lattice4 in its rare branch."""
    for param in optimizer.param_groups[0]["params"]:
        param.grad.copy_(param.grad.roll(1))
    return measure.seconds(optimizer.step)


def _rows(args: argparse.Namespace) -> list[list[str]]:
    torch.set_num_threads(args.threads)
    torch.manual_seed(0)
    optimizers = dict(_contenders(args))
    # The first round allocates the state and builds the kernels.
    rounds = [
        {name: _time_step(optimizer) for name, optimizer in optimizers.items()}
        for _ in range(1 + args.rounds)
    ][1:]
    seconds = {name: statistics.median(each[name] for each in rounds) for name in optimizers}
    moved = {name: _bytes_moved(optimizer) for name, optimizer in optimizers.items()}
    baseline = next(iter(optimizers))
    return [
        [
            compiler.instruction_set(),
            name,
            f"{seconds[name] * 1e3:.1f}",
            f"{moved[name] / args.weights:.2f}",
            f"{seconds[baseline] / seconds[name]:.2f}",
            f"{moved[baseline] / moved[name]:.2f}",
            f"{seconds[FUSED] / seconds[name]:.2f}",
        ]
        for name in optimizers
    ]


def _rows_with(instruction_set: str, args: argparse.Namespace) -> list[list[str]]:
    """torch chooses its instruction set once per process, and our kernel follows it."""
    capability = {"portable": "default", "NEON": "default"}.get(instruction_set, instruction_set)
    with (
        mock.patch.dict(os.environ, ATEN_CPU_CAPABILITY=capability.lower()),
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process,
    ):
        return process.submit(_rows, args).result()


def main() -> None:
    widest = compiler.instruction_set()
    available = [widest, *_NARROWER.get(widest, [])]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weights", type=positive, default=160_000_000, help="each takes 32 bytes")
    parser.add_argument("--threads", type=positive, default=2)
    parser.add_argument("--rounds", type=positive, default=5)
    parser.add_argument("--instruction-sets", nargs="+", choices=available, default=available)
    parser.add_argument("--settings", nargs="+", choices=OURS, default=list(OURS))
    parser.add_argument(
        "--no-deepspeed",
        action="store_true",
        help="step the fp32 weights with torch's fused AdamW, which needs no build",
    )
    args = parser.parse_args()

    header = ["instructions", "contender", "ms", "bytes", "speed", "limit", "against fused bf16"]
    rows = [row for name in args.instruction_sets for row in _rows_with(name, args)]
    print(f"{measure.machine()}, {args.threads} threads, {args.weights:,} weights")
    print("Speed is relative to the fp32 step, and its limit is the ratio of the bytes moved.")
    print(format_table([header, *rows], text_columns=2))


if __name__ == "__main__":
    main()
