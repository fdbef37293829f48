"""Write a checkpoint in the other layout, with fp32 state for torch.optim, or as weights alone."""

import argparse
import os
import tempfile
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from tqdm import tqdm

from shardq8.checkpoint import peers, save, tree
from shardq8.checkpoint.format import sharded_read
from shardq8.checkpoint.format.safetensors import is_dense
from shardq8.checkpoint.reading import ATTEMPTS
from shardq8.checkpoint.store import folders
from shardq8.checkpoint.store.location import Location
from shardq8.cli import limits, reading, trainer_folder, weights_export
from shardq8.comm.group import Group
from shardq8.errors import CheckpointError
from shardq8.optim.export import export_state_dict
from shardq8.optim.state import schema
from shardq8.optim.state.saved import TensorShard

MOST_DOWNLOAD_BYTES = 1 << 30
"""A larger single file at a URL goes to a temporary file, and not into memory."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    reading.add_arguments(parser)
    parser.add_argument("output", help="where to write")
    parser.add_argument(
        "--to",
        required=True,
        type=str.lower,
        choices=("single", "sharded", "torch", "safetensors"),
        help="a layout, one file with fp32 state, or the weights as a folder or .safetensors file",
    )
    parser.add_argument("--force", action="store_true", help="replace the output if it exists")
    weights_export.add_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    source, output = Location.of(arguments.path), Location.of(arguments.output)
    if found := trainer_folder.look_at(source):
        raise CheckpointError(
            f"{source} holds the weights in a file of their own, which needs no conversion. To "
            f"convert the optimizer's state, pass {source / found.optimizer}."
        )
    export = weights_export.WeightsExport(arguments) if arguments.to == "safetensors" else None
    if not export and any(vars(arguments)[name] is not None for name in weights_export.OPTIONS):
        raise ValueError(
            "--submodule, --config, --adapter and --max-shard-size need --to safetensors."
        )
    if not arguments.force and (export.would_replace() if export else output.kind()):
        raise FileExistsError(f"{output} exists. Pass --force to replace it.")
    if export:
        _write_weights(arguments, export)
    else:
        content, location, record, size = reading.read(arguments, keep=True)
        with reading.blaming(location):
            if not arguments.trust:
                tensors = tree.find(content, is_dense).values()
                limits.check_growth(size, sum(values.nbytes for values in tensors))
            if isinstance(record, peers.Origin):
                content = sharded_read.materialise(content)
            _write_checkpoint(content, arguments.output, arguments.to)
    print(f"Wrote {output}")
    return 0


def _write_weights(arguments: argparse.Namespace, export: weights_export.WeightsExport) -> None:
    """Leaves the weights on disk until each is written, so that their size does not matter."""
    source = Location.of(arguments.path)
    if not source.is_local and source.is_file() and source.size() > MOST_DOWNLOAD_BYTES:
        with tempfile.TemporaryDirectory() as scratch:  # the reader would hold it in memory
            copy = os.path.join(scratch, source.name)
            source.fs.get_file(source.path, copy)
            return _write_weights(argparse.Namespace(**vars(arguments) | {"path": copy}), export)
    for attempts_left in reversed(range(ATTEMPTS)):
        before = folders.version(source)
        try:
            content, location, _, size = reading.read(arguments, keep=False)
            return export.write(content, location, size)
        except CheckpointError:  # another job's save removes a sharded checkpoint's files
            if not attempts_left or folders.version(source) == before:
                raise
    return None


def _write_checkpoint(content: Any, output: str, to: str) -> None:
    converters = {
        "torch": export_state_dict,
        "single": sharded_read.materialise,
        "sharded": _as_shards,
    }
    ours = [state for state in reading.optimizers(content).values() if schema.HEADER in state]
    with tqdm(desc="writing", total=len(ours) + 1, unit="part", disable=None) as bar:

        def convert(_: tree.Path, state: Mapping[str, Any]) -> Any:
            if schema.HEADER not in state:
                return state
            for entry in state["state"].values():
                limits.check_shape(entry["shape"])
            converted = converters[to](state)
            bar.update()
            return converted

        converted = tree.replace(content, reading.is_optimizer, convert)
        weights = content.get("state_dict") if isinstance(content, Mapping) else None
        alike = list(tree.find(weights, is_dense).values())
        layout = "sharded" if to == "sharded" else "single"
        save.write(converted, output, Group(alone=True), layout, alike)
        bar.update()


def _as_shards(state_dict: Mapping[str, Any]) -> dict[str, Any]:
    """Marks the codec's fields for the ranks' files. What other code keeps lies deeper."""
    whole = sharded_read.materialise(state_dict)
    state = tree.replace(
        whole["state"],
        lambda node: isinstance(node, Tensor) and node.dim() == 1,
        lambda path, flat: flat if len(path) > 2 else TensorShard(flat, 0, len(flat)),
    )
    return {**whole, "state": state}
