"""Checks each engine's bytes per parameter against the formula that `shardq8 plan` uses.

The measurement is the growth of peak resident memory in a training step from one model to a larger
one, so that buckets, libraries and activations cancel. It is that of the fullest rank.
"""

import argparse
import functools
import gc
from collections.abc import Callable
from unittest import mock

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import shardq8
from benchmarks import measure
from benchmarks.sharding import stack, torch_in_backward
from benchmarks.trainers import OURS, fully_sharded
from shardq8._text import format_table
from shardq8.cli.estimate import FORMULAS, STATE_BYTES
from tests import ranks

Stepper = Callable[[nn.Module], Callable[[], object]]
"""Sets a model up, and returns what takes one training step."""
WIDTH = 512
LAYERS = (12, 48)
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
ENGINES = {engine: (engine, "lattice") for engine in FORMULAS}
"""Each name's formula and codec."""
ENGINES["stage 2, in backward, lattice4"] = ("stage 2, in backward", "lattice4")


def formula(name: str, dtype: str, size: int) -> float:
    engine, codec = ENGINES[name]
    return FORMULAS[engine](DTYPES[dtype].itemsize, STATE_BYTES[codec], size)


def _stepper(name: str, module: nn.Module) -> Callable[[], object]:
    engine, codec = ENGINES[name]
    dtype = module[0].weight.dtype
    inputs = torch.randn(2, WIDTH, dtype=dtype)
    if engine == "FSDP2":
        fully_sharded(module)
    model, optimizer = module, shardq8.AdamW8bit(module.parameters(), codec=codec)
    if engine.startswith("DDP"):
        model = DistributedDataParallel(module, gradient_as_bucket_view=True, bucket_cap_mb=1)
        if engine == "DDP, in backward":
            return torch_in_backward(model, inputs)
        optimizer = torch.optim.AdamW(module.parameters(), fused=True)
    if engine.startswith("ZeRO"):
        from tests.optim.placement.deepspeed_on_cpu import engine_for

        limits = ("reduce_bucket_size", "allgather_bucket_size", "stage3_prefetch_bucket_size")
        limits += ("stage3_max_live_parameters", "stage3_max_reuse_distance")
        zero = {"stage": int(engine[-1]), **dict.fromkeys(limits, 2 * WIDTH**2)}
        config = {"zero_optimization": zero, "bf16": {"enabled": dtype == torch.bfloat16}}
        model = engine_for(module, optimizer, config)

        def step() -> None:
            model.backward(model(inputs).sum())
            # gloo gathers into a copy, so one call for the whole model would count it twice.
            at_once = zero["stage"] == 3
            with mock.patch("deepspeed.comm.has_all_gather_into_tensor", return_value=at_once):
                model.step()

        return step
    if engine in OURS:
        buckets = {} if engine == "stage 3" else {"bucket_cap_mb": 1}
        model, optimizer = shardq8.shard(module, optimizer, **OURS[engine], **buckets)
    return lambda: (model(inputs).sum().backward(), optimizer.step(), optimizer.zero_grad())


def _peak_bytes(stepper: Stepper, dtype: torch.dtype, layers: int) -> int:
    gc.collect()
    since_start = measure.Peak()
    step = stepper(stack(layers, WIDTH).to(dtype))
    step()
    step()  # DDP rebuilds its buckets here
    gc.collect()
    measure.Peak()  # forgets the peak of the setup
    step()
    return since_start.bytes()


def growth_per_parameter(stepper: Stepper, dtype: torch.dtype) -> float:
    _, small, large = (_peak_bytes(stepper, dtype, layers) for layers in (2, *LAYERS))
    return (large - small) / ((LAYERS[1] - LAYERS[0]) * WIDTH**2)


def bytes_per_parameter(cases: list[tuple[str, str]]) -> list[float]:
    gc.freeze()  # so that collecting need not walk all of torch
    measure.return_freed_memory()
    return [
        growth_per_parameter(functools.partial(_stepper, name), DTYPES[dtype])
        for name, dtype in cases
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="*", default=[1, 2, 3, 4])
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=list(ENGINES))
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=list(DTYPES))
    args = parser.parse_args()
    cases = [(engine, dtype) for dtype in args.dtypes for engine in args.engines]
    rows = [["engine", "weights", "ranks", "measured B/param", "formula"]]
    for size in args.ranks:
        by_case = zip(*ranks.run(bytes_per_parameter, size, cases, timeout=900), strict=True)
        for (engine, dtype), found in zip(cases, by_case, strict=True):
            expected = formula(engine, dtype, size)
            rows.append([engine, dtype, str(size), f"{max(found):.2f}", f"{expected:.2f}"])
    print(f"{measure.machine()}\n{format_table(rows)}")


if __name__ == "__main__":
    from benchmarks import memory  # under this name the ranks can import its functions

    memory.main()
