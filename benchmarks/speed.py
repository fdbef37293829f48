"""Times the whole `optimizer.step()` beside torch's fused AdamW, its peers and the memory limit.

Contenders take turns on the same weights and gradients, so that all meet the same machine.
"""

import argparse
import importlib
import importlib.util
import json
import statistics
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import shardq8
from benchmarks import measure
from benchmarks.flags import positive
from benchmarks.shapes import MODELS
from shardq8._text import format_bytes, format_table
from shardq8.codecs import CODECS
from shardq8.optim.classes import BY_RULE_NAME

BASELINE, LIMIT = "torch fused", "traffic only"
PEERS = {
    "bitsandbytes": ("bitsandbytes.optim", "AdamW8bit"),
    "torchao": ("torchao.optim", "AdamW8bit"),
    "flashoptim": ("flashoptim", "FlashAdamW"),
}
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
_SLOW_SECONDS = 0.5

Step = Callable[[], object]


def _traffic(weights: Tensor, grads: Tensor, state_bytes: int) -> Step:
    """Reads and writes what our step does, in two flat passes with next to no arithmetic."""
    state = torch.zeros(state_bytes // 4, dtype=torch.int32, device=weights.device)
    return lambda: (weights.add_(grads, alpha=1e-6), state.add_(1))


def _ours(rule: str, params: list[Tensor], codec: str) -> torch.optim.Optimizer:
    options = {"momentum": 0.9} if rule in ("sgd", "lars") else {}
    return BY_RULE_NAME[rule](params, lr=1e-5, codec=codec, **options)


def _contenders(
    args: argparse.Namespace, rule: str, params: list[Tensor]
) -> Iterator[tuple[str, Any]]:
    yield BASELINE, torch.optim.AdamW(params, lr=1e-5, fused=True)
    for codec in args.codecs:
        yield codec, _ours(rule, params, codec)
    for name in args.peers if rule == "adamw" else ():
        module, cls = PEERS[name]
        if importlib.util.find_spec(name) and (name != "flashoptim" or params[0].is_cuda):
            yield name, getattr(importlib.import_module(module), cls)(params, lr=1e-5)


def _case(args: argparse.Namespace, model: str, dtype: str, rule: str) -> Iterator[dict[str, Any]]:
    device, shapes = torch.device(args.device), MODELS[model]
    sizes = [torch.Size(shape).numel() for shape in shapes]
    weights, grads = (
        torch.randn(sum(sizes), device=device).mul_(scale).to(DTYPES[dtype])
        for scale in (1, args.grad_scale)
    )
    params = []
    for shape, weight, grad in zip(shapes, weights.split(sizes), grads.split(sizes), strict=True):
        params.append(weight.view(shape).requires_grad_())
        params[-1].grad = grad.view(shape)

    optimizers = dict(_contenders(args, rule, params))
    steps: dict[str, Step] = {name: optimizer.step for name, optimizer in optimizers.items()}
    first = {name: measure.seconds(step, device) for name, step in steps.items()}
    steps[LIMIT] = _traffic(weights, grads, shardq8.state_size(optimizers[args.codecs[0]]).bytes)
    extra, times = {}, {name: [] for name in steps}
    for name, step in steps.items():
        peak = measure.Peak(device)
        step()
        extra[name] = peak.bytes()
    for _ in range(args.rounds):
        for name, step in steps.items():
            if len(times[name]) < 3 or min(times[name]) < _SLOW_SECONDS:
                times[name].append(measure.seconds(step, device))

    medians = {name: statistics.median(values) for name, values in times.items()}
    for name, median in medians.items():
        yield {
            "model": model,
            "parameters": sum(sizes),
            "dtype": dtype,
            "rule": rule,
            "contender": name,
            "median_ms": median * 1e3,
            "ratio": medians[BASELINE] / median,
            "share_of_limit": medians[LIMIT] / median if name in args.codecs else None,
            "first_step_s": first.get(name),
            "extra_bytes": extra[name],
        }


def _table(results: list[dict[str, Any]]) -> str:
    def shown(value: float | None, spec: str) -> str:
        return "" if value is None else format(value, spec)

    rows = [
        ["model", "weights", "rule", "contender", "ms", "ratio", "of limit", "first s", "extra"]
    ]
    for row in results:
        model = f"{row['model']} ({row['parameters'] / 1e6:.0f}M)"
        figures = zip(
            (row[key] for key in ("median_ms", "ratio", "share_of_limit", "first_step_s")),
            (".2f", ".2f", ".0%", ".2f"),
            strict=True,
        )
        labels = model, row["dtype"], row["rule"], row["contender"]
        rows.append(
            [*labels, *(shown(*pair) for pair in figures), format_bytes(row["extra_bytes"])]
        )
    return format_table(rows, text_columns=4)


def plot(report: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    results = [row for row in report["results"] if row["rule"] == report["results"][0]["rule"]]
    dtypes, models, names = (
        list(dict.fromkeys(row[key] for row in results)) for key in ("dtype", "model", "contender")
    )
    names.remove(BASELINE)
    figure = Figure(figsize=(5.5 * len(dtypes), 3.8), layout="constrained")
    panels = figure.subplots(1, len(dtypes), sharey=True, squeeze=False)[0]
    for axes, dtype in zip(panels, dtypes, strict=True):
        width = 0.85 / len(names)
        for number, name in enumerate(names):
            rows = [row for row in results if (row["dtype"], row["contender"]) == (dtype, name)]
            places = [
                models.index(r["model"]) + (number - (len(names) - 1) / 2) * width for r in rows
            ]
            color = "0.8" if name == LIMIT else f"C{number}"
            axes.bar(places, [row["ratio"] for row in rows], width, label=name, color=color)
        axes.axhline(1, color="black", linewidth=1, label=BASELINE)
        axes.set_xticks(range(len(models)), models)
        axes.set_title(f"{dtype} weights")
    panels[0].set_ylabel("speed, relative to torch's fused AdamW")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=6)
    figure.suptitle(report["machine"])
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=list(DTYPES))
    parser.add_argument(
        "--rules", nargs="+", choices=sorted(BY_RULE_NAME.keys() - {"muon"}), default=["adamw"]
    )
    parser.add_argument("--codecs", nargs="+", choices=CODECS, default=["lattice", "dynamic"])
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--grad-scale", type=float, default=1, help="1e-40 makes them denormal")
    parser.add_argument("--threads", type=positive, default=2)
    parser.add_argument("--rounds", type=positive, default=21)
    parser.add_argument("--json", type=Path)
    parser.add_argument("--plot", type=Path)
    args = parser.parse_args()
    if args.device != "cpu" and not torch.cuda.is_available():
        parser.error("torch sees no GPU")
    for output in filter(None, (args.json, args.plot)):
        output.parent.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(args.threads)
    torch.manual_seed(0)
    measure.return_freed_memory()

    threads = f", {args.threads} threads" if args.device == "cpu" else ""
    machine = measure.machine(torch.device(args.device)) + threads
    cases = [(m, d, r) for m in args.models for d in args.dtypes for r in args.rules]
    report = {"machine": machine, "results": [row for case in cases for row in _case(args, *case)]}
    print(f"{machine}\n{_table(report['results'])}")
    if args.json:
        args.json.write_text(json.dumps(report, indent=1))
    if args.plot:
        plot(report, args.plot)


if __name__ == "__main__":
    main()
