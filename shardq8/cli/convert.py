"""Write a checkpoint in the other layout, with fp32 state for torch.optim, or as weights alone."""

import argparse
import functools
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from tqdm import tqdm

from shardq8.checkpoint import save, tree
from shardq8.checkpoint.format import safetensors, sharded_read
from shardq8.checkpoint.restoring import WEIGHT_KEYS
from shardq8.checkpoint.store import folders
from shardq8.checkpoint.store.location import Location
from shardq8.cli import limits, reading, trainer_folder
from shardq8.comm.group import Group
from shardq8.errors import CheckpointError
from shardq8.optim.export import export_state_dict
from shardq8.optim.state import schema
from shardq8.optim.state.saved import TensorShard


def add_arguments(parser: argparse.ArgumentParser) -> None:
    reading.add_arguments(parser)
    parser.add_argument("output", help="where to write")
    parser.add_argument(
        "--to",
        required=True,
        type=str.lower,
        choices=("single", "sharded", "torch", "safetensors"),
        help="a layout, one file with fp32 state, or the weights alone",
    )
    parser.add_argument("--force", action="store_true", help="replace the output if it exists")


def run(arguments: argparse.Namespace) -> int:
    source, output = Location.of(arguments.path), Location.of(arguments.output)
    if found := trainer_folder.look_at(source):
        raise CheckpointError(
            f"{source} holds the weights in a file of their own, which needs no conversion. To "
            f"convert the optimizer's state, pass {source / found.optimizer}."
        )
    if not arguments.force and (output.is_file() or output.is_folder()):
        raise FileExistsError(f"{output} exists. Pass --force to replace it.")
    if arguments.to == "safetensors" and output.resolved() == source.resolved():
        raise ValueError("The weights alone would replace the checkpoint. Choose another output.")
    content, location, _, size = reading.read(arguments, keep=True)
    with reading.blaming(location):
        if not arguments.trust:
            tensors = tree.find(content, reading.is_dense).values()
            limits.check_growth(size, sum(values.nbytes for values in tensors))
        if arguments.to == "safetensors":
            _write_weights(content, output)
        else:
            _write_checkpoint(content, arguments.output, arguments.to)
    print(f"Wrote {output}")
    return 0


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
        alike = list(tree.find(weights, reading.is_dense).values())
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


def _write_weights(content: Any, output: Location) -> None:
    top = content if isinstance(content, Mapping) else {}
    is_bare = bool(top) and all(isinstance(values, Tensor) for values in top.values())
    weights = top if is_bare else next((top[key] for key in WEIGHT_KEYS if key in top), None)
    if not isinstance(weights, Mapping):
        raise CheckpointError(f"it has no weights under any of {list(WEIGHT_KEYS)}")
    for name, values in weights.items():
        if not reading.is_dense(values) or values.dtype not in safetensors.DTYPE_NAMES:
            raise CheckpointError(f"safetensors cannot hold {name!r}. Use --to single")
    total = sum(values.nbytes for values in weights.values())
    with tqdm(desc="writing", total=total, unit="B", unit_scale=True, disable=None) as bar:

        def counted(values: Tensor) -> Tensor:
            bar.update(values.nbytes)
            return values.detach()

        entries = [
            safetensors.Entry(
                str(name), values.dtype, values.shape, functools.partial(counted, values)
            )
            for name, values in weights.items()
        ]
        with folders.replacing_with_file(output) as file:
            safetensors.write(entries, file)
