"""Verify a checkpoint, and show its version, step, codecs and sizes."""

import argparse
import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from shardq8._on_disk import OnDisk
from shardq8._text import format_bytes, format_table, printable
from shardq8.checkpoint import peers, tree
from shardq8.checkpoint.format.manifest import Manifest
from shardq8.checkpoint.format.safetensors import is_dense
from shardq8.checkpoint.reading import Loaded
from shardq8.checkpoint.store.location import Location
from shardq8.cli import limits, reading, trainer_folder
from shardq8.optim.state import schema
from shardq8.optim.state.saved import Deferred


def add_arguments(parser: argparse.ArgumentParser) -> None:
    reading.add_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(arguments: argparse.Namespace) -> int:
    if found := trainer_folder.look_at(Location.of(arguments.path)):
        arguments.path = f"{arguments.path.rstrip('/')}/{found.optimizer}"
    loaded = reading.read(arguments, keep=False)
    with reading.blaming(loaded.location):
        report = _report(loaded)
    if found:
        report |= found.facts
        for each in report["optimizers"]:
            each["key"] = each["key"] or found.optimizer
    print(json.dumps(report, indent=2) if arguments.json else _as_text(report))
    return 0


def _report(loaded: Loaded) -> dict[str, Any]:
    content, location, source, size = loaded
    top = content if isinstance(content, Mapping) else {}
    optimizers = [_optimizer(path, state) for path, state in reading.optimizers(content).items()]
    version: int | None
    if isinstance(source, Manifest):
        layout, checksums, version = "sharded", "verified", source.version
    elif isinstance(source, peers.Origin):
        layout, version = source.library, None
        checksums = "verified" if source.is_verified else "not checked"
    else:
        layout, checksums = "single", "absent" if source.checksum is None else "verified"
        version = source.version or next((each["version"] for each in optimizers), None)
    steps = [each["step"] for each in optimizers if each["step"] is not None]
    step = top.get("global_step")
    return {
        "path": location.path,
        "layout": layout,
        "version": version,
        "ranks": len(source.files) if isinstance(source, Manifest) else None,
        "step": step if isinstance(step, int) and 0 <= step < 2**63 else max(steps, default=None),
        "checksums": checksums,
        "bytes": size,
        "weight_bytes": _bytes(top["state_dict"]) if "state_dict" in top else None,
        "optimizers": optimizers,
    }


def _optimizer(path: tree.Path, state_dict: Mapping[str, Any]) -> dict[str, Any]:
    header = state_dict.get(schema.HEADER)
    if header is not None:
        schema.check_version(header["format"])
    entries = [entry for entry in state_dict["state"].values() if entry]
    codecs: dict[str, dict[str, int]] = {}
    for entry in entries:
        sums = codecs.setdefault(str(entry.get("codec", "foreign")).partition(" {")[0], {})
        tensors = [values for values in entry.values() if isinstance(values, Tensor | OnDisk)]
        largest = max((values.numel() for values in tensors), default=0)
        count = limits.check_shape(entry["shape"]) if header else largest
        for key, number in (("tensors", 1), ("parameters", count), ("bytes", _bytes(entry))):
            sums[key] = sums.get(key, 0) + number
    steps = [schema.read_step(entry["step"]) for entry in entries if "step" in entry]
    return {
        "key": "/".join(map(str, path)),
        "rule": str(header["rule"]) if header else None,
        "version": header["format"] if header else None,
        "step": max(steps, default=None),
        "codecs": codecs,
    }


def _bytes(content: Any) -> int:
    """Adds up the tensors' sizes, counting tied weights once."""
    found = tree.find(content, lambda node: isinstance(node, Tensor | Deferred)).values()
    distinct = {(t.data_ptr(), t.numel()) if is_dense(t) else id(t): t for t in found}
    return sum(map(_stored_bytes, distinct.values()))


def _stored_bytes(values: Tensor | Deferred) -> int:
    if isinstance(values, Tensor) and values.is_meta:
        return 0
    if isinstance(values, Tensor) and values.layout != torch.strided:
        entries = values.to_sparse_coo().coalesce()
        return entries.values().nbytes + entries.indices().nbytes
    return values.numel() * values.dtype.itemsize


def _as_text(report: dict[str, Any]) -> str:
    facts = {
        **{key: report[key] for key in ("path", "layout", "version", "ranks", "step", "checksums")},
        "on disk": format_bytes(report["bytes"]),
        "weights": report["weight_bytes"] and format_bytes(report["weight_bytes"]),
    }
    parts = [format_table([row for row in facts.items() if row[1] is not None], text_columns=2)]
    for optimizer in report["optimizers"]:
        rows = [["codec", "tensors", "parameters", "size", "bytes per parameter"]]
        for codec, sums in optimizer["codecs"].items():
            size, each = sums["bytes"], sums["bytes"] / max(sums["parameters"], 1)
            counts = sums["tensors"], f"{sums['parameters']:,}"
            rows.append([codec, *counts, format_bytes(size), f"{each:.2f}"])
        # torch's checkpoints of FSDP2 keep our entries, and drop the header that names the rule.
        is_foreign = optimizer["codecs"].keys() <= {"foreign"}
        rule = optimizer["rule"] or ("another library's optimizer" if is_foreign else "shardq8")
        parts.append(f"{printable(optimizer['key'])}: {printable(rule)}\n{format_table(rows)}")
    return "\n\n".join(parts)
