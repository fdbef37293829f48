"""Compares a rank's peak memory on a GPU with what `shardq8 plan` computes for each setting.

The model is 32 square bf16 layers, and its batch one row, so activations take next to nothing.
Without enough GPUs it runs on pretend ones, which count torch's tensors alone.
"""

import argparse
import contextlib
import io
import json
import logging
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import nn

import shardq8
from benchmarks import measure
from benchmarks.flags import positive
from shardq8 import cli
from shardq8._text import format_bytes, format_table
from tests import ranks


def _model(width: int, device: torch.device) -> nn.Module:
    options = {"bias": False, "device": device, "dtype": torch.bfloat16}
    return nn.Sequential(*(nn.Linear(width, width, **options) for _ in range(32)))


def _plan(width: int, device: torch.device) -> list[dict[str, Any]]:
    card, size = (
        torch.cuda.get_device_properties(device).total_memory,
        torch.distributed.get_world_size(),
    )
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()) as text:
        torch.save(
            {"state_dict": _model(width, device).state_dict()}, path := Path(folder, "model")
        )
        cli.main(["plan", str(path), f"--memory={card >> 20}MiB", f"--ranks={size}", "--json"])
    return json.loads(text.getvalue())["settings"]


def _peak(width: int, device: torch.device, options: dict[str, Any] | None) -> int:
    """In the third step, by which DDP has remade its buckets. No options means DDP."""
    ranks.free_dropped_models(device)
    before, module = torch.cuda.memory_allocated(device), _model(width, device)
    optimizer = torch.optim.AdamW(module.parameters(), fused=options is None)
    if options is None:
        model = nn.parallel.DistributedDataParallel(module, gradient_as_bucket_view=True)
    else:
        model, optimizer = shardq8.shard(module, optimizer, **options)
    for _ in range(3):
        torch.cuda.reset_peak_memory_stats(device)
        model(torch.ones(1, width, dtype=torch.bfloat16, device=device)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    return torch.cuda.max_memory_allocated(device) - before


def compare(width: int) -> tuple[str, list[tuple[str, int, int]]]:
    """For `ranks.run`. Returns the card's name, and each setting's planned and measured bytes."""
    logging.getLogger("shardq8").setLevel(logging.WARNING)
    torch.cuda.set_device(device := ranks.device())
    _peak(64, device, None)  # cuBLAS keeps a workspace, which is no part of the plan
    return measure.machine(device), [
        (each["name"], each["device_bytes"], _peak(width, device, each["options"]))
        for each in _plan(width, device)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=positive, default=2048)
    parser.add_argument("--ranks", type=positive, default=2)
    args = parser.parse_args()
    results = ranks.run(compare, args.ranks, args.width, transport="nccl", timeout=600)
    rows = [["setting", "planned", "measured", "measured / planned"]]
    for by_rank in zip(*(settings for _, settings in results), strict=True):
        name, planned, peak = max(by_rank)
        rows.append([name, format_bytes(planned), format_bytes(peak), f"{peak / planned:.2f}"])
    print(f"{results[0][0]}, {32 * args.width**2 / 1e6:.0f}M parameters on {args.ranks} ranks")
    print(format_table(rows))


if __name__ == "__main__":
    from benchmarks import peak_memory  # under this name a rank can import its functions

    peak_memory.main()
