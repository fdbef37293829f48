"""What transformers' `save_pretrained` would write for a model, without holding its weights.

The library itself names and converts the weights, first as empty stand-ins. Only those that it
splits or joins, as it does a layer's experts, are ever whole in memory, one group at a time.
"""

import copy
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from shardq8 import _on_disk, _rowmajor
from shardq8._compat import transformers_saving
from shardq8._on_disk import OnDisk
from shardq8.checkpoint import tree
from shardq8.checkpoint.format import model_folder, safetensors
from shardq8.checkpoint.format.model_folder import Weight
from shardq8.checkpoint.store.folders import MODEL_CONFIG


def transformers_base(model: object) -> Any:
    """Returns PreTrainedModel if the model is one, and otherwise None. It imports nothing."""
    return _base(model, "transformers.modeling_utils", "PreTrainedModel")


def diffusers_base(model: object) -> Any:
    return _base(model, "diffusers.models.modeling_utils", "ModelMixin")


def library_base(model: object) -> Any:
    """Returns the class of a Hugging Face library from which the model has `save_pretrained`."""
    return peft_base(model) or transformers_base(model) or diffusers_base(model)


def peft_base(model: object) -> Any:
    return _base(model, "peft.peft_model", "PeftModel")


def _base(model: object, module: str, name: str) -> Any:
    cls = getattr(sys.modules.get(module), name, None)
    return cls if cls and isinstance(model, cls) else None


def first_unstorable(weights: Mapping[str, Any]) -> str | None:
    for name, weight in weights.items():
        is_dense = isinstance(weight, OnDisk) or safetensors.is_dense(weight)
        if not is_dense or weight.dtype not in safetensors.DTYPE_NAMES:
            return name
    return None


def config_files(model: Any, dtype: torch.dtype) -> dict[str, bytes]:
    """Returns the config, the generation config and any custom code, by their files' names."""
    if diffusers_base(model):
        return {MODEL_CONFIG: model.to_json_string().encode()}
    from transformers.dynamic_module_utils import custom_object_save

    config = copy.deepcopy(model.config)
    config.dtype, config.architectures = str(dtype).removeprefix("torch."), [type(model).__name__]
    with tempfile.TemporaryDirectory() as folder:
        if model.is_remote_code():
            custom_object_save(model, folder, config=config)
        config.save_pretrained(folder)
        if model.can_generate():
            model.generation_config.save_pretrained(folder)
        return files_in(Path(folder))


def files_in(folder: Path) -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def saved_weights(
    model: Any, weights: Mapping[str, Weight], original_format: bool = True
) -> dict[str, Weight]:
    """Takes weights under the model's names, and returns those of its files."""
    if diffusers_base(model):
        return dict(weights)
    left_out = transformers_saving.keys_never_saved(model)
    for name, tied_to in getattr(model, "all_tied_weights_keys", {}).items():
        if name in weights and tied_to in weights and _is_same(weights[name], weights[tied_to]):
            left_out.add(name)
    kept = {name: weight for name, weight in weights.items() if name not in left_out}
    return _converted(model, kept) if original_format else kept


def _is_same(one: Weight, other: Weight) -> bool:
    if isinstance(one, Tensor) and isinstance(other, Tensor):
        return safetensors.identity(one) == safetensors.identity(other)
    return one is other


class _Tracer(TorchFunctionMode):
    """Notes on each tensor that is computed the names of the weights that went into it."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        names = {n for each in _tensors([args, kwargs]) for n in getattr(each, "made_of", ())}
        for each in _tensors(result) if names else ():
            vars(each)["made_of"] = names
        return result


def _tensors(nested: Any) -> Iterable[Tensor]:
    return tree.find(nested, torch.is_tensor).values()


def _converted(model: Any, weights: Mapping[str, Weight]) -> dict[str, Weight]:
    empty = {n: torch.empty(w.shape, dtype=w.dtype, device="meta") for n, w in weights.items()}
    names_by_id = {id(each): name for name, each in empty.items()}
    for name, each in empty.items():
        vars(each)["made_of"] = {name}
    with _Tracer():
        outline = transformers_saving.in_original_format(model, dict(empty))

    result = {n: weights[names_by_id[id(t)]] for n, t in outline.items() if id(t) in names_by_id}
    computed = {name: each for name, each in outline.items() if name not in result}
    converter = _Converter(model, weights)
    for group, names in _groups(model, empty, computed):
        for name in names:
            result[name] = Converted(
                converter, group, name, outline[name].dtype, outline[name].shape
            )
    return {name: result[name] for name in outline}


def _groups(
    model: Any, empty: Mapping[str, Tensor], computed: Mapping[str, Tensor]
) -> Iterator[tuple[frozenset[str], list[str]]]:
    """Yields the smallest sets of weights that convert on their own, with their results' names."""
    group, shapes = frozenset[str](), dict[str, torch.Size]()

    def is_complete() -> bool:
        try:
            made = transformers_saving.in_original_format(model, {n: empty[n] for n in group})
        except (LookupError, RuntimeError, ValueError):
            return False
        return {name: each.shape for name, each in made.items()} == shapes

    for name, each in computed.items():
        if group and not group >= vars(each)["made_of"] and is_complete():
            yield group, list(shapes)
            group, shapes = frozenset(), {}
        group, shapes[name] = group | vars(each)["made_of"], each.shape
    if group and not is_complete():
        raise RuntimeError(
            f"transformers cannot convert {min(group)!r} apart from the rest of the model. Call "
            "save_pretrained with save_original_format=False."
        )
    yield group, list(shapes)


class _Converter:
    """Converts one group of weights at a time, and holds only the latest result."""

    def __init__(self, model: nn.Module, weights: Mapping[str, Weight]) -> None:
        self._model, self.weights = model, weights
        self._group: frozenset[str] = frozenset()
        self._results: dict[str, Tensor] = {}

    def results(self, group: frozenset[str]) -> dict[str, Tensor]:
        if group != self._group:
            self._results = {}
            wholes = {name: _whole(self.weights[name]) for name in sorted(group)}
            self._results = transformers_saving.in_original_format(self._model, wholes)
            self._group = group
        return self._results


def _whole(weight: Weight) -> Tensor:
    whole = torch.empty(weight.shape, dtype=weight.dtype, device="cpu")
    for start, stop in model_folder.chunk_ranges(weight):
        whole.view(-1)[start:stop] = _on_disk.read(weight, start, stop)
    return whole


@dataclass(eq=False)
class Converted(OnDisk):
    """Stands for a tensor of the files that is computed from some of the model's weights."""

    converter: _Converter
    group: frozenset[str]
    name: str
    dtype: torch.dtype
    shape: torch.Size

    @property
    def inputs(self) -> list[Weight]:
        return [self.converter.weights[name] for name in sorted(self.group)]

    def read(self, start: int, stop: int) -> Tensor:
        return _rowmajor.read(self.converter.results(self.group)[self.name], start, stop)
