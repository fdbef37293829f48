"""Times saving and loading, with the peak extra memory, beside ZeroRedundancyOptimizer."""

import argparse
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.optim import ZeroRedundancyOptimizer

import shardq8
from benchmarks import measure
from benchmarks.sharding import WIDTH, stack
from shardq8._text import format_table
from tests import ranks

CONTENDERS = ("ZeroRedundancyOptimizer", "single", "sharded", "background")


def _measured(work: Callable[[], object]) -> tuple[float, int]:
    dist.barrier()
    peak = measure.Peak()
    return measure.seconds(lambda: (work(), dist.barrier())), peak.bytes()


def save_and_load(contender: str, layers: int, path: Path) -> tuple[tuple[float, int], ...]:
    measure.return_freed_memory()
    module = stack(layers)
    if contender == "ZeroRedundancyOptimizer":
        model = module
        optimizer = ZeroRedundancyOptimizer(module.parameters(), torch.optim.AdamW, fused=True)

        def save() -> None:
            optimizer.consolidate_state_dict()
            if dist.get_rank() == 0:
                with path.open("wb") as file:
                    torch.save([module.state_dict(), optimizer.state_dict()], file)
                    os.fsync(file.fileno())

        def load() -> None:
            weights, state = torch.load(path)
            module.load_state_dict(weights)
            optimizer.load_state_dict(state)
    else:
        model, optimizer = shardq8.shard(module, torch.optim.AdamW(module.parameters()))
        layout, pending = "single" if contender == "single" else "sharded", []

        def save() -> None:
            background = contender == "background"
            pending.append(shardq8.save(path, model, optimizer, layout, background=background))

        def load() -> None:
            shardq8.load(path, model, optimizer)

    model(torch.randn(2, WIDTH)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    saving = _measured(save)
    if contender == "background":
        pending[0].result()
    return saving, _measured(load)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--millions", type=int, nargs="+", default=[20, 200])
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--dir", help="a folder on the file system to measure")
    args = parser.parse_args()
    print(f"{measure.machine()}, {args.ranks} ranks. Memory is the largest rank's, in B/param.")
    rows = [
        ["contender", "params", "save s", "memory", "load s", "memory", "state on disk B/param"]
    ]
    for millions in args.millions:
        layers = round(millions * 1e6 / WIDTH**2)
        parameters = layers * WIDTH**2
        for name in CONTENDERS:
            with tempfile.TemporaryDirectory(dir=args.dir) as folder:
                results = ranks.run(
                    save_and_load, args.ranks, name, layers, Path(folder, "c"), timeout=900
                )
                on_disk = sum(f.stat().st_size for f in Path(folder).rglob("*") if f.is_file())
            rows.append([name, f"{parameters / 1e6:.0f}M"])
            for phase in zip(*results, strict=True):
                times, peaks = zip(*phase, strict=True)
                rows[-1] += [f"{max(times):.2f}", f"{max(peaks) / parameters:.1f}"]
            rows[-1].append(f"{on_disk / parameters - 4:.3f}")
    print(format_table(rows))


if __name__ == "__main__":
    from benchmarks import checkpoints  # under this name the ranks can import its functions

    checkpoints.main()
