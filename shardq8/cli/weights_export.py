"""`convert --to safetensors`, which writes one model of a checkpoint for `from_pretrained`."""

import argparse
import itertools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from shardq8._compat import hugging_face
from shardq8._on_disk import OnDisk
from shardq8._text import printable
from shardq8.checkpoint.export import model_files
from shardq8.checkpoint.format import model_folder, safetensors
from shardq8.checkpoint.format.model_folder import Weight
from shardq8.checkpoint.restoring import WEIGHT_KEYS
from shardq8.checkpoint.store import folders
from shardq8.checkpoint.store.folders import MODEL_CONFIG, WeightFiles
from shardq8.checkpoint.store.location import Location
from shardq8.cli import adapter_export, limits, reading
from shardq8.cli.model_config import ModelConfig
from shardq8.errors import CheckpointError
from shardq8.optim.state_dict.matching import without_wrappers

OPTIONS = ("submodule", "config", "adapter", "max_shard_size")
_GENERATION_CONFIG = "generation_config.json"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options = parser.add_argument_group("with --to safetensors")
    options.add_argument(
        "--submodule",
        metavar="NAME",
        help="write only this submodule, without its prefix, or . for all under their own names "
        "(default: the model that a LightningModule wholly wraps)",
    )
    options.add_argument(
        "--config",
        metavar="PATH",
        help="a Hugging Face folder or config.json, to check the weights against and to copy "
        "(default: the config.json that is in the output folder)",
    )
    options.add_argument(
        "--adapter",
        metavar="PATH",
        help="an adapter_config.json or its folder, to write only that PEFT adapter "
        "(it needs the base model's --config)",
    )
    options.add_argument(
        "--max-shard-size",
        metavar="SIZE",
        help=f"of each file (default: {model_folder.DEFAULT_FILE_SIZE})",
    )


class WeightsExport:
    """Checks the options at once, since reading a large checkpoint takes a while."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self._arguments, self._output = arguments, Location.of(arguments.output)
        self._is_one_file = self._output.name.endswith(".safetensors")
        if self._is_one_file and any(vars(arguments)[name] for name in OPTIONS[1:]):
            raise ValueError(
                "--config, --adapter and --max-shard-size need a folder as the output."
            )
        if self._output.resolved() == Location.of(arguments.path).resolved():
            raise ValueError(
                "The weights alone would replace the checkpoint. Choose another output."
            )
        size = arguments.max_shard_size or model_folder.DEFAULT_FILE_SIZE
        self._most_bytes = model_folder.file_bytes(size)
        folder = self._output.parent if self._is_one_file else self._output
        given = Location.of(arguments.config) if arguments.config else folder / MODEL_CONFIG
        self._config_file = given / MODEL_CONFIG if given.is_folder() else given
        if arguments.config and not self._config_file.is_file():
            raise FileNotFoundError(
                f"{self._config_file} does not exist. For a model on the Hub, pass the folder that "
                "`hf download NAME config.json generation_config.json` prints."
            )
        # A config does not describe a file of any other name.
        usual_names = [each.single for each in WeightFiles]
        self._is_for_from_pretrained = not self._is_one_file or self._output.name in usual_names
        self._config = ModelConfig(self._config_file if self._is_for_from_pretrained else None)
        self._adapter = adapter_export.Adapter(arguments.adapter) if arguments.adapter else None
        if self._adapter and self._config.of_transformers is None:
            raise ValueError(
                "--adapter needs the --config of a base model that transformers itself has. For "
                "any other, load the checkpoint into the model and save its adapter."
            )

    def would_replace(self) -> bool:
        if self._is_one_file or self._output.is_file():
            return self._output.kind() is not None
        if self._adapter:
            return self._adapter.would_replace(self._output)
        has_config = self._arguments.config and (self._output / MODEL_CONFIG).is_file()
        return bool(has_config) or model_folder.has_weights(self._output, self._config.names)

    def write(self, content: Any, origin: Location, stored_bytes: int) -> None:
        with reading.blaming(origin):
            everything = _weights_in(content)
        chosen, prefixes = self._arguments.submodule, _common_prefixes(everything)
        prefix = prefixes[: 1 + ("pytorch-lightning_version" in content)][-1]
        if chosen is not None:
            prefixes = [prefix := f"{chosen.strip('.')}.".lstrip(".")]
        if not _under(prefix, everything):
            raise ValueError(f"{origin} has no submodule {chosen!r}. {_pick_one(everything)}")
        is_checked = chosen != "." or self._adapter is not None
        if is_checked and self._is_for_from_pretrained and not self._adapter:
            _require_no_adapter(_under(prefix, everything), origin, self._config.names)
        found = self._matching_model(everything, prefixes) if is_checked else None
        model, prefix = found or (None, prefix)
        weights = _under(prefix, everything)
        with reading.blaming(origin):
            if (name := model_files.first_unstorable(weights)) is not None:
                raise CheckpointError(f"safetensors cannot hold {name!r}. Use --to single")
            if not self._arguments.trust:
                limits.check_growth(stored_bytes, sum(map(model_folder.size_of, weights.values())))
        if self._adapter:
            adapter_export.write(self._arguments.output, model, weights)
            return
        small_files = self._config_files(model, weights) if self._arguments.config else {}
        self._write(model_files.saved_weights(model, weights) if model else weights, small_files)
        if prefix:
            print(printable(f"Took the submodule {prefix[:-1]!r}."))
        if self._is_for_from_pretrained and not self._config_file.is_file():
            print("from_pretrained also needs a config.json: --config checks and copies one.")
        elif self._is_for_from_pretrained and model is None:
            print(f"The weights were not checked against {self._config_file}.")

    def _matching_model(
        self, weights: Mapping[str, Weight], prefixes: list[str]
    ) -> tuple[Any, str] | None:
        """Finds the config's model that has just these weights under one of the prefixes.

        It raises if none has, since from_pretrained would make up the weights that it misses.
        """
        misfits = []
        models = self._config.empty_models()
        for model in self._adapter.attached_to(models) if self._adapter else models:
            shapes = {name: each.shape for name, each in model.state_dict().items()}
            optional = set(getattr(model, "all_tied_weights_keys", ()))
            if self._adapter:
                optional |= adapter_export.optional_names(model)
            for prefix in prefixes:
                found = {n: getattr(w, "shape", ()) for n, w in _under(prefix, weights).items()}
                wrong = [f"has no {n!r}" for n in shapes if n not in found and n not in optional]
                wrong += [
                    f"has {name!r} in shape {list(shape)}, and not {list(shapes[name])}"
                    if name in shapes
                    else f"also has {name!r}"
                    for name, shape in found.items()
                    if shapes.get(name) != shape
                ]
                if not wrong:
                    return model, prefix
                misfits.append((len(wrong), type(model).__name__, wrong[0]))
        if not misfits:
            return None
        _, name, cause = min(misfits, key=lambda each: each[0])
        files = [self._config_file, *([self._adapter.config_file] if self._adapter else ())]
        raise ValueError(
            f"The weights do not fit the {name} of {' and '.join(map(str, files))}: the checkpoint "
            f"{cause}. Pass the config that it was trained with. {_pick_one(weights)}"
        )

    def _config_files(self, model: Any, weights: Mapping[str, Weight]) -> dict[str, bytes]:
        files = {MODEL_CONFIG: self._config_file.read()}
        if model is not None:
            floats = (each.dtype for each in weights.values() if each.dtype.is_floating_point)
            files = model_files.config_files(model, next(floats, torch.float32))
        if (generation := self._config_file.parent / _GENERATION_CONFIG).is_file():
            files[_GENERATION_CONFIG] = generation.read()
        elif (self._output / _GENERATION_CONFIG).is_file():  # the user's is better than a default
            files.pop(_GENERATION_CONFIG, None)
        return files

    def _write(self, weights: Mapping[str, Weight], small_files: Mapping[str, bytes]) -> None:
        total = sum(map(model_folder.size_of, weights.values()))
        with tqdm(desc="writing", total=total, unit="B", unit_scale=True, disable=None) as bar:
            if not self._is_one_file:
                layout = self._most_bytes, self._config.names
                model_folder.write(self._output, weights, small_files, *layout, bar.update)
                return
            with folders.replacing_with_file(self._output) as file:
                safetensors.write(model_folder.entries(weights, bar.update), file, checksums=False)


def _weights_in(content: Any) -> dict[str, Any]:
    top = content if isinstance(content, Mapping) else {}
    is_bare = bool(top) and all(isinstance(values, Tensor | OnDisk) for values in top.values())
    weights = top if is_bare else next((top[key] for key in WEIGHT_KEYS if key in top), None)
    if not isinstance(weights, Mapping) or not weights:
        raise CheckpointError(f"it has no weights under any of {list(WEIGHT_KEYS)}")
    return {without_wrappers(str(name)): values for name, values in weights.items()}


def _require_no_adapter(weights: Mapping[str, Any], origin: Location, names: WeightFiles) -> None:
    """from_pretrained would not know these names, and would make up the weights."""
    if name := hugging_face.adapter_weight(weights):
        way_out = "Pass --adapter with the adapter's config and --config with the base model's"
        if names is WeightFiles.DIFFUSERS:
            way_out = "Load it into the model with shardq8.load and call save_lora_adapter"
        raise ValueError(
            f"{origin} holds a PEFT adapter, as its {name!r} shows. {way_out}, or pass "
            "--submodule . to keep all weights under names that from_pretrained does not know."
        )


def _common_prefixes(weights: Mapping[str, Any]) -> list[str]:
    """Returns the prefixes that all the names have, from the empty one to the longest."""
    modules = next(iter(weights)).split(".")[:-1][: limits.MOST_DEPTH]
    prefixes = itertools.accumulate((f"{name}." for name in modules), initial="")
    return [each for each in prefixes if all(name.startswith(each) for name in weights)]


def _under(prefix: str, weights: Mapping[str, Any]) -> dict[str, Any]:
    return {n.removeprefix(prefix): each for n, each in weights.items() if n.startswith(prefix)}


def _pick_one(weights: Mapping[str, Any]) -> str:
    names = dict.fromkeys(name.partition(".")[0] for name in weights if "." in name)
    return f"--submodule takes {', '.join([*map(repr, names), 'or . for all, unchecked'])}."
