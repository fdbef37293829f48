"""Times saving and loading, with the peak extra memory, beside ZeroRedundancyOptimizer."""

import argparse
import os
import statistics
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


def _figures(contender: str, layers: int, size: int, parent: str | None) -> list[float]:
    """Seconds and bytes per parameter of the save and of the load, and of the state on disk."""
    parameters = layers * WIDTH**2
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        results = ranks.run(save_and_load, size, contender, layers, Path(folder, "c"), timeout=900)
        on_disk = sum(f.stat().st_size for f in Path(folder).rglob("*") if f.is_file())
    figures = []
    for phase in zip(*results, strict=True):
        times, peaks = zip(*phase, strict=True)
        figures += [max(times), max(peaks) / parameters]
    return [*figures, on_disk / parameters - 4]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--millions", type=int, nargs="+", default=[20, 200])
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument("--repeats", type=int, default=1, help="show the medians of so many turns")
    parser.add_argument("--dir", help="a folder on the file system to measure")
    args = parser.parse_args()
    if min(args.ranks, args.repeats, *args.millions) < 1:
        parser.error("--millions, --ranks and --repeats must be at least 1")
    print(f"{measure.machine()}, {args.ranks} ranks. Memory is the largest rank's, in B/param.")
    rows = [
        ["contender", "params", "save s", "memory", "load s", "memory", "state on disk B/param"]
    ]
    for millions in args.millions:
        layers = round(millions * 1e6 / WIDTH**2)
        turns = [
            [_figures(name, layers, args.ranks, args.dir) for name in args.only]
            for _ in range(args.repeats)
        ]
        for name, *own in zip(args.only, *turns, strict=True):
            medians = map(statistics.median, zip(*own, strict=True))
            cells = map(format, medians, (".2f", ".1f", ".2f", ".1f", ".3f"))
            rows.append([name, f"{layers * WIDTH**2 / 1e6:.0f}M", *cells])
    print(format_table(rows))


if __name__ == "__main__":
    from benchmarks import checkpoints  # under this name the ranks can import its functions

    checkpoints.main()
