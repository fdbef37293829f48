"""Checks each engine's bytes per parameter against a formula, and computes them for large models.

The measurement is the growth of peak resident memory in a training step from one model to a larger
one, so that buckets, libraries and activations cancel. It is that of the fullest rank.
"""

import argparse
import gc
from collections.abc import Callable
from unittest import mock

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import shardq8
from benchmarks import measure
from benchmarks.sharding import STATE_BYTES, stack
from shardq8._text import format_table
from tests import ranks

WIDTH = 512
LAYERS = (12, 48)
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
# Of a weight's bytes w, its state's bytes s, and the number of ranks n.
FORMULAS: dict[str, Callable[[int, float, int], float]] = {
    "stage 1": lambda w, s, n: 2 * w + s / n,
    "stage 2": lambda w, s, n: w + (w + s) / n,
    "FSDP2": lambda w, s, n: (2 * w + s) / n,
    # DeepSpeed's temporary copies were fitted to measurements on 1 and 2 ranks.
    "ZeRO-1": lambda w, s, n: max(2 * w + (4 + s) / n, w + (12 + s) / n),
    "ZeRO-2": lambda w, s, n: w + (12 + s) / n,
    "ZeRO-3": lambda w, s, n: ({4: 12, 2: 14}[w] + s) / n,
}


def _stepper(engine: str, module: nn.Module) -> Callable[[], object]:
    dtype = module[0].weight.dtype
    inputs = torch.randn(2, WIDTH, dtype=dtype)
    if engine == "FSDP2":
        mesh = init_device_mesh("cpu", (torch.distributed.get_world_size(),))
        for part in (*module, module):
            fully_shard(part, mesh=mesh)
    model, optimizer = module, shardq8.AdamW8bit(module.parameters())
    if engine.startswith("ZeRO"):
        from tests.engines.deepspeed_on_cpu import engine_for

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
    if engine.startswith("stage"):
        model, optimizer = shardq8.shard(module, optimizer, int(engine[-1]), bucket_cap_mb=1)
    return lambda: (model(inputs).sum().backward(), optimizer.step(), optimizer.zero_grad())


def _peak_bytes(engine: str, dtype: torch.dtype, layers: int) -> int:
    gc.collect()
    since_start = measure.Peak()
    step = _stepper(engine, stack(layers, WIDTH).to(dtype))
    step()
    step()  # DDP rebuilds its buckets here
    gc.collect()
    measure.Peak()  # forgets the peak of the setup
    step()
    return since_start.bytes()


def bytes_per_parameter(cases: list[tuple[str, str]]) -> list[float]:
    gc.freeze()  # so that collecting need not walk all of torch
    measure.return_freed_memory()
    found = []
    for engine, dtype in cases:
        _, small, large = (_peak_bytes(engine, DTYPES[dtype], n) for n in (2, *LAYERS))
        found.append((large - small) / ((LAYERS[1] - LAYERS[0]) * WIDTH**2))
    return found


def computed(dtype: str) -> str:
    rows = [["model", "ranks", *FORMULAS]]
    for billions in (1, 7, 70):
        for size in (8, 64, 512):
            cells = []
            for formula in FORMULAS.values():
                both = (formula(DTYPES[dtype].itemsize, s, size) for s in (STATE_BYTES, 8))
                cells.append(" / ".join(f"{each * billions:.3g}" for each in both))
            rows.append([f"{billions}B", str(size), *cells])
    return format_table(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="*", default=[1, 2, 3, 4])
    parser.add_argument("--engines", nargs="+", choices=FORMULAS, default=list(FORMULAS))
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=list(DTYPES))
    args = parser.parse_args()
    cases = [(engine, dtype) for dtype in args.dtypes for engine in args.engines]
    rows = [["engine", "weights", "ranks", "measured B/param", "formula"]]
    for size in args.ranks:
        by_case = zip(*ranks.run(bytes_per_parameter, size, cases, timeout=900), strict=True)
        for (engine, dtype), found in zip(cases, by_case, strict=True):
            formula = FORMULAS[engine](DTYPES[dtype].itemsize, STATE_BYTES, size)
            rows.append([engine, dtype, str(size), f"{max(found):.2f}", f"{formula:.2f}"])
    print(f"{measure.machine()}\n{format_table(rows)}")
    for dtype in args.dtypes:
        print(f"\nComputed GB per rank, {dtype} weights, 8-bit / fp32 state\n{computed(dtype)}")


if __name__ == "__main__":
    from benchmarks import memory  # under this name the ranks can import its functions

    memory.main()
