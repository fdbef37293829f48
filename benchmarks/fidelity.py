"""How far updates from quantized state are from fp32 updates, on the same gradients.

python -m benchmarks.fidelity [--steps 1000] [--plot FILE]
"""

import argparse
import functools
import importlib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

import shardq8
from benchmarks import streams
from benchmarks.flags import positive, writable
from shardq8._text import format_table
from shardq8.optim import classes

Factory = Callable[[list[Tensor]], Optimizer]

OURS = ("lattice", "dynamic", "lattice4")
PEERS = ("bitsandbytes", "torchao", "torchao-4bit")
EIGHT_BIT = ("lattice", "dynamic", "bitsandbytes", "torchao")
COLUMNS = (*EIGHT_BIT, "lattice4", "torchao-4bit")
# Each with its options, and the peers that have the same rule under the same class name.
RULES: dict[str, tuple[str, dict[str, Any], tuple[str, ...]]] = {
    "AdamW": ("AdamW8bit", {"weight_decay": 0}, PEERS),
    "AdamW, beta2 0.95": ("AdamW8bit", {"weight_decay": 0, "betas": (0.9, 0.95)}, PEERS),
    "SGD": ("SGD8bit", {"momentum": 0.9}, ("bitsandbytes",)),
    "RMSprop": ("RMSprop8bit", {}, ("bitsandbytes",)),
    "RMSprop, centered": ("RMSprop8bit", {"centered": True, "momentum": 0.9}, ()),
    "Adagrad": ("Adagrad8bit", {}, ("bitsandbytes",)),
    "Lion": ("Lion8bit", {}, ("bitsandbytes",)),
    "AdEMAMix": ("AdEMAMix8bit", {"weight_decay": 0}, ("bitsandbytes",)),
    "LAMB": ("LAMB8bit", {}, ()),
    "LARS": ("LARS8bit", {"trust_coefficient": 1.0}, ()),
}
# AdamW8bit has Adam's kernel, and benchmarks.muon measures Muon.
_LISTED = {name for name, *_ in RULES.values()} | {"Adam8bit", "Muon8bit"}
RULES |= {
    name.removesuffix("8bit"): (name, {}, ()) for name in classes.__all__ if name not in _LISTED
}


class Fidelity(NamedTuple):
    error: float
    """The L2 norm of all errors, relative to that of all fp32 updates."""
    typical: float
    """The median over the weights of each one's own such error, which outliers cannot mask."""
    peak: float
    """The largest update of any weight, relative to fp32's largest."""
    own_peak: float
    """The most by which any weight's largest update exceeds its own largest in fp32."""


def measure(
    gradients: Iterable[list[Tensor]], exact: Factory, others: Mapping[str, Factory]
) -> dict[str, Fidelity]:
    optimizers: list[Optimizer] = []
    squares = peaks = torch.zeros((), dtype=torch.float64)
    for grads in gradients:
        optimizers = optimizers or [
            make([torch.zeros_like(grad, requires_grad=True) for grad in grads])
            for make in (exact, *others.values())
        ]
        updates = torch.stack([_update(optimizer, grads) for optimizer in optimizers]).double()
        peaks = torch.maximum(peaks, updates.abs())
        updates[1:] -= updates[0]
        squares = squares + updates.square()
    moved = peaks[0] > 0
    return {
        name: Fidelity(
            float((squares[row].sum() / squares[0].sum()).sqrt()),
            float((squares[row] / squares[0])[moved].median().sqrt()),
            float(peaks[row].max() / peaks[0].max()),
            float((peaks[row] / peaks[0])[(peaks[row] != 0) | moved].max()),
        )
        for row, name in enumerate(others, start=1)
    }


@torch.no_grad()
def _update(optimizer: Optimizer, grads: list[Tensor]) -> Tensor:
    """Weights go back to zero before each step, so that what they hold after it is the update."""
    weights = optimizer.param_groups[0]["params"]
    for weight, grad in zip(weights, grads, strict=True):
        weight.zero_()
        weight.grad = grad.clone()
        if "trust_coefficient" in optimizer.defaults:
            weight.view(-1)[-1] = 1  # it needs a norm, and one weight costs the others no digits
    optimizer.step()
    return torch.cat([weight.view(-1)[:-1] for weight in weights])


def compare(
    rule: str, gradients: Iterable[list[Tensor]], columns: Iterable[str] = EIGHT_BIT
) -> dict[str, Fidelity]:
    """Against torch.optim where it has the rule, and otherwise against our fp32 state."""
    name, options, peers = RULES[rule]
    ours = functools.partial(getattr(shardq8, name), lr=1.0, **options)
    others: dict[str, Factory] = {}
    for column in columns:
        if column in peers:
            library, _, width = column.partition("-")
            module = importlib.import_module(f"{library}.optim")
            theirs = getattr(module, name.replace("8bit", width or "8bit"))
            others[column] = functools.partial(theirs, lr=1.0, **options)
        elif column in OURS and (column != "lattice4" or name == "AdamW8bit"):
            others[column] = functools.partial(ours, codec=column)
    in_torch = getattr(torch.optim, name.removesuffix("8bit"), None)
    exact = (
        functools.partial(in_torch, lr=1.0, **options)
        if in_torch
        else functools.partial(ours, codec="fp32")
    )
    return measure(gradients, exact, others)


def _percent(error: float) -> str:
    return f"{error:.1%}" if error < 10 else "blows up"


def _table(results: Mapping[str, Mapping[str, Fidelity]], title: str, columns: list[str]) -> str:
    def cell(figures: Fidelity | None) -> str:
        if figures is None:
            return ""
        error, typical, peak, own_peak = figures
        return f"{_percent(error)} {_percent(typical)} {peak:.3g} {own_peak:.3g}"

    rows = [(name, *(cell(row.get(column)) for column in columns)) for name, row in results.items()]
    return format_table([(title, *columns), *rows])


def _plot(
    results: Mapping[str, Mapping[str, Mapping[str, Fidelity]]], columns: list[str], path: Path
) -> None:
    from matplotlib.figure import Figure

    panels = {
        "Every rule, on a language model": {
            rule: by_stream["language model"] for rule, by_stream in results.items()
        },
        "AdamW, on hostile gradients": {name: results["AdamW"][name] for name in streams.HOSTILE},
    }
    figure = Figure(figsize=(11, 4.8), layout="constrained")
    for axes, (title, rows) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        for number, (column, marker) in enumerate(zip(columns, "os^Dvx", strict=False)):
            errors = {y: row[column].error for y, row in enumerate(rows.values()) if column in row}
            # Beyond the axis, and NaN, are drawn at its end.
            shown = [100 * error if error < 10 else 1000 for error in errors.values()]
            axes.plot(
                shown,
                [y + 0.12 * (number - (len(columns) - 1) / 2) for y in errors],
                marker,
                label=column,
                markersize=5,
            )
        axes.set(
            title=title, xscale="log", xlim=(0.1, 1300), xlabel="Error of the update, against fp32"
        )
        axes.set_xticks([0.1, 1, 10, 100, 1000], ["0.1%", "1%", "10%", "100%", "≥1000%"])
        axes.set_yticks(range(len(rows)), list(rows))
        axes.invert_yaxis()
        axes.grid(alpha=0.3)
    figure.legend(
        *axes.get_legend_handles_labels(), loc="outside upper center", ncols=6, frameon=False
    )
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--steps", type=positive, default=1000, help="each holds 0.5 MB of gradients"
    )
    parser.add_argument("--rules", nargs="+", choices=RULES, default=list(RULES))
    parser.add_argument("--columns", nargs="+", choices=COLUMNS, default=EIGHT_BIT)
    parser.add_argument("--no-peers", action="store_true", help="leave out the other libraries")
    parser.add_argument("--plot", type=writable, help="needs matplotlib, and the rule AdamW")
    arguments = parser.parse_args()
    if arguments.plot and "AdamW" not in arguments.rules:
        parser.error("--plot needs the rule AdamW")
    torch.compiler.set_stance("force_eager")  # torchao would compile for every shape

    print(
        "Each cell: error, the median weight's error, largest update, and largest against its own."
    )
    columns = [name for name in arguments.columns if name in OURS or not arguments.no_peers]
    sources = streams.REAL | streams.HOSTILE
    results = {}
    for rule in arguments.rules:
        results[rule] = {
            name: compare(rule, stream(arguments.steps), columns)
            for name, stream in sources.items()
        }
        print("", _table(results[rule], rule, columns), sep="\n", flush=True)
    if arguments.plot:
        _plot(results, columns, arguments.plot)


if __name__ == "__main__":
    main()
