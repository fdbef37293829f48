"""Times the way from a Hugging Face folder to a sharded Llama and back, with the peak memory."""

import argparse
import gc
import random
import re
import shutil
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoConfig, AutoModelForCausalLM, LlamaConfig

import shardq8
from benchmarks import measure
from shardq8._text import format_table
from tests import ranks

DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}
NOTES = """\
The files are bf16, and in the page cache. "build and load" goes from nothing to a sharded model
with an AdamW that has no state yet. `from_pretrained alone` shards nothing and has no optimizer,
and in bf16 only maps the files. "load alone" fills a model that is sharded already. Memory is the
most private memory that any rank added, in bytes per parameter, sampled every 2 ms. Unlike the
other two writers, transformers' does not wait for the disk."""


def _blank(folder: Path, dtype: torch.dtype) -> Any:
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder), dtype=dtype)


def _at_stage_3(model: Any) -> Any:
    shardq8.shard(model, torch.optim.AdamW(model.parameters()), stage=3)
    return model


def by_shardq8(folder: Path, dtype: torch.dtype) -> Any:
    shardq8.load(folder, model := _blank(folder, dtype))
    return _at_stage_3(model)


def by_from_pretrained(folder: Path, dtype: torch.dtype) -> Any:
    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)


def by_torchs_reader(folder: Path, dtype: torch.dtype) -> Any:
    model, mesh = _blank(folder, dtype), init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    model.to_empty(device="cpu")
    from_torchs_reader(folder, model)
    torch.optim.AdamW(model.parameters())
    return model


def from_torchs_reader(folder: Path, model: Any) -> None:
    dcp.load(model.state_dict(), storage_reader=dcp.HuggingFaceStorageReader(str(folder)))


def to_transformers_writer(folder: Path, model: Any) -> None:
    """On sharded weights `save_pretrained` would be shardq8's own writer."""
    with shardq8.gathered(model):
        model.save_pretrained(folder)


def to_torchs_writer(folder: Path, model: Any) -> None:
    state = model.state_dict()
    writer = dcp.HuggingFaceStorageWriter(
        str(folder), dict.fromkeys(state, 1), save_distributed=True, enable_consolidation=True
    )
    dcp.save(state, storage_writer=writer)


# Each has the way to build a model, and the way to load into that model again.
LOADS = {
    "shardq8.load": (by_shardq8, shardq8.load),
    "HuggingFaceStorageReader": (by_torchs_reader, from_torchs_reader),
    "from_pretrained, then shard": (lambda *args: _at_stage_3(by_from_pretrained(*args)), None),
    "from_pretrained alone": (by_from_pretrained, None),
}
EXPORTS = {
    "shardq8.save": (by_shardq8, lambda to, model: shardq8.save(to, model, layout="safetensors")),
    "save_pretrained, gathered": (by_shardq8, to_transformers_writer),
    "HuggingFaceStorageWriter": (by_torchs_reader, to_torchs_writer),
}


def _private_bytes() -> int:
    status = Path("/proc/self/status").read_text()
    return 1024 * sum(map(int, re.findall(r"^Rss(?:Anon|Shmem):\s*(\d+)", status, re.MULTILINE)))


def _measured(call: Callable[..., Any], *args: Any) -> tuple[Any, tuple[float, int]]:
    """Returns the call's result, with its seconds and the most private memory that it added."""
    gc.collect()
    samples, done = [_private_bytes()], threading.Event()

    def sample() -> None:
        while not done.wait(0.002):
            samples.append(_private_bytes())

    dist.barrier()
    (sampler := threading.Thread(target=sample, daemon=True)).start()
    start, result = time.perf_counter(), call(*args)
    dist.barrier()
    seconds = time.perf_counter() - start
    done.set()
    sampler.join()
    return result, (seconds, max(*samples, _private_bytes()) - samples[0])


def _write_llama(folder: Path, millions: float) -> int:
    """Returns its number of parameters. Each layer has about 12 times its width squared."""
    layers = 2 if millions < 10 else 16
    width = 64 * max(round((millions * 1e6 / (12 * layers + 32)) ** 0.5 / 64), 1)
    sizes = {"hidden_size": width, "intermediate_size": width * 8 // 3, "vocab_size": 16 * width}
    config = LlamaConfig(num_hidden_layers=layers, num_attention_heads=width // 64, **sizes)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    if dist.get_rank() == 0:
        for param in model.to_empty(device="cpu").parameters():
            param.detach().copy_(torch.randn(param.shape[-1]))
        model.save_pretrained(folder, max_shard_size="1GB")
    dist.barrier()
    return model.num_parameters()


def _compare(
    parent: Path, millions: float, repeats: int, contenders: Collection[str] = (*LOADS, *EXPORTS)
) -> dict[tuple[Any, ...], list[Any]]:
    loads, exports = ({k: v for k, v in t.items() if k in contenders} for t in (LOADS, EXPORTS))
    folder, output = parent / "in", parent / "out"
    count, figures = _write_llama(folder, millions), {}
    expected = by_from_pretrained(folder, torch.bfloat16).lm_head.weight[-1].clone()
    for turn in range(repeats):
        for label, dtype in DTYPES.items():
            # A virtual machine is slow to get back memory that it has left unused. So the order
            # changes from turn to turn, and each contender starts on memory that was just used.
            for name, (build, load) in random.Random(turn).sample(list(loads.items()), len(loads)):
                torch.ones(count // dist.get_world_size(), dtype=dtype)
                model, found = _measured(build, folder, dtype)
                figures.setdefault((count, f"build and load as {label}", name), []).append(found)
                if load:
                    model.lm_head.weight.detach().zero_()
                    found = _measured(load, folder, model)[1]
                    figures.setdefault((count, f"load alone as {label}", name), []).append(found)
                head = model.lm_head.weight.detach()
                head = head.full_tensor() if hasattr(head, "full_tensor") else head
                assert head[-1].equal(expected.to(dtype)), name
                del model, head
        for name, (load, export) in exports.items():
            found = _measured(export, output, load(folder, torch.bfloat16))[1]
            figures.setdefault((count, "export as bf16", name), []).append(found)
            if dist.get_rank() == 0:
                assert sum(file.stat().st_size for file in output.glob("*.safetensors")) > 2 * count
                shutil.rmtree(output)
    dist.barrier()
    if dist.get_rank() == 0:
        shutil.rmtree(folder)
    return figures


def on_each_rank(
    parent: Path, sizes: list[float], repeats: int, contenders: list[str]
) -> dict[tuple[Any, ...], Any]:
    measure.return_freed_memory()
    transformers.logging.disable_progress_bar()
    if max(sizes) >= 10:
        _compare(parent, 1, 1, contenders)  # so that no contender pays for imports
    found = (_compare(parent, size, repeats, contenders) for size in sizes)
    return {key: each for figures in found for key, each in figures.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--millions", type=float, nargs="+", default=[100, 1000])
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=1, help="show the medians of so many turns")
    names = [*LOADS, *EXPORTS]
    parser.add_argument("--contenders", nargs="+", choices=names, default=names)
    parser.add_argument("--dir", help="a folder on the file system to measure")
    args = parser.parse_args()
    if args.ranks < 2 or args.repeats < 1 or min(args.millions) <= 0:
        parser.error("--ranks must be at least 2, --repeats at least 1, and --millions above 0")
    with tempfile.TemporaryDirectory(dir=args.dir) as parent:
        details = Path(parent), args.millions, args.repeats, args.contenders
        results = ranks.run(on_each_rank, args.ranks, *details, timeout=3600)
    rows = [["params", "what", "contender", "seconds", "memory"]]
    for key in sorted(results[0], key=lambda key: (*key[:2], names.index(key[2]))):
        turns = list(zip(*(each[key] for each in results), strict=True))
        seconds, peak = (
            statistics.median(max(r[at] for r in turn) for turn in turns) for at in (0, 1)
        )
        rows.append([f"{key[0] / 1e6:.0f}M", *key[1:], f"{seconds:.2f}", f"{peak / key[0]:.2f}"])
    print(f"{measure.machine()}, {args.ranks} ranks.\n{NOTES}\n{format_table(rows, 3)}")


if __name__ == "__main__":
    from benchmarks import pretrained  # under this name the ranks can import its functions

    pretrained.main()
