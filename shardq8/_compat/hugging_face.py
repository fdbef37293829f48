"""How transformers names and converts saved weights, and how PEFT wraps layers.

Neither is imported until a model shows that the program uses it.
"""

import copy
import functools
import re
import sys
import types
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from shardq8._compat.library import Library

_transformers = Library("transformers")
_LOADING = "loading pretrained weights"

PEFT_WRAPPERS = re.compile(r"(?<![^.])(base_layer|original_module|modules_to_save\.[^.]+)\.")
"""PEFT puts these into the names of the base model's weights."""
_PEFT_PARTS = re.compile(r"(?<![^.])(base_layer|lora_A|lora_embedding_A|prompt_encoder)\.")


def _is_a(module: object, package: str, class_name: str) -> bool:
    return package in sys.modules and isinstance(module, getattr(sys.modules[package], class_name))


def is_model(module: object) -> bool:
    return _is_a(module, "transformers.modeling_utils", "PreTrainedModel")


def is_diffusers_model(module: object) -> bool:
    return _is_a(module, "diffusers.models.modeling_utils", "ModelMixin")


@Library("diffusers").needed_for(_LOADING)
def renamed_by_diffusers(model: Any, weights: Mapping[str, Any]) -> dict[str, Any]:
    """Gives attention layers today's names, which the files of many published models predate."""
    model._fix_state_dict_keys_on_load(renamed := dict(weights))
    return renamed


def generation_config(model: Any, saved: Mapping[str, Any] | None) -> Any:
    """Returns what `from_pretrained` would make of the file, if the model can generate."""
    if saved is None or not (is_model(model) and model.can_generate()):
        return None
    return type(model.generation_config).from_dict(dict(saved))


def is_marked_as_initialised(module_or_tensor: object) -> bool:
    """Says whether transformers has initialised this module, or loaded this tensor."""
    return bool(vars(module_or_tensor).get("_is_hf_initialized"))


class Conversion(NamedTuple):
    """Describes how transformers makes some of a model's weights from some saved ones."""

    model: Any
    converter: Any
    first_target: str
    saved_names: dict[str, list[str]]
    """These are listed by the converter's pattern that they fit."""

    def apply(self, tensors: Mapping[str, list[Tensor]]) -> dict[str, Tensor]:
        """Takes tensors that are listed like `saved_names`, and returns the weights by name."""
        converter = copy.deepcopy(self.converter)
        converter.collected_tensors.update(tensors)
        made = converter.convert(self.first_target, model=self.model, config=self.model.config)
        return {name: each[0] if isinstance(each, list) else each for name, each in made.items()}

    @property
    def is_row_by_row(self) -> bool:
        """Says whether row i comes from item i of each list alone, as for stacked experts."""
        from transformers.core_model_loading import Concatenate, MergeModulelist

        first, *others = self.converter.operations
        stacks = type(first) is MergeModulelist and first.dim == 0
        return stacks and all(type(each) is Concatenate and each.dim > 0 for each in others)


def map_names(
    model: Any, saved: Collection[str], live: Mapping[str, Tensor]
) -> tuple[dict[str, str], list[Conversion]]:
    """Returns the new name of each saved weight that needs no more, and the conversions."""
    from transformers import conversion_mapping
    from transformers import core_model_loading as loading

    _transformers.require(loading, "rename_source_key", "dot_natural_key", feature=_LOADING)
    _transformers.require(conversion_mapping, "get_model_conversion_mapping", feature=_LOADING)
    mapping = conversion_mapping.get_model_conversion_mapping(model)
    renamings = [each for each in mapping if isinstance(each, loading.WeightRenaming)]
    converters = [each for each in mapping if isinstance(each, loading.WeightConverter)]
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
    renamed: dict[str, str] = {}
    conversions: dict[str, Conversion] = {}
    prefix = model.base_model_prefix
    for old in sorted(saved, key=loading.dot_natural_key):
        new, pattern = loading.rename_source_key(old, renamings, converters, prefix, live)
        if new not in live:
            new, pattern = (
                (loading.rename_source_key(old, [], [], prefix, live)[0] if old in live else old),
                None,
            )
        if pattern is None:
            renamed[old] = new
        else:
            conversion = conversions.setdefault(
                new, Conversion(model, by_pattern[pattern], new, {})
            )
            conversion.saved_names.setdefault(pattern, []).append(old)
    return renamed, list(conversions.values())


@_transformers.needed_for(_LOADING)
def without_harmless(
    model: Any, missing: list[str], unexpected: list[str]
) -> tuple[list[str], list[str]]:
    """Drops the names that this model's class says need no report."""
    names = types.SimpleNamespace(missing_keys=set(missing), unexpected_keys=set(unexpected))
    model._adjust_missing_and_unexpected_keys(names)
    return (
        [name for name in missing if name in names.missing_keys],
        [name for name in unexpected if name in names.unexpected_keys],
    )


def adapter_weight(names: Collection[str]) -> str | None:
    """Returns a name that shows these to be the weights of a model with PEFT's default adapter."""
    if not any(map(_PEFT_PARTS.search, names)):
        return None
    return next((name for name in names if "default" in name.split(".")), None)


def adapter_modules(layer: Any) -> list[nn.Module]:
    """Lists the children of one of PEFT's layers that hold its adapters' own weights."""
    if not _is_a(layer, "peft.tuners.tuners_utils", "BaseTunerLayer"):
        return []
    return [child for name, child in layer.named_children() if name != "base_layer"]


def adapter_initialisers(layer: Any, configs: Mapping[str, Any]) -> list[Callable[[], None]] | None:
    """Returns what starts each of a layer's adapters, or None if one needs real base weights."""
    if not _is_a(layer, "peft.tuners.lora", "LoraLayer") or layer.lora_variant:
        return None
    ways = {name: getattr(configs.get(name), "init_lora_weights", None) for name in layer.r}
    if any(way not in (True, False, "gaussian") for way in ways.values()):
        return None
    return [functools.partial(layer.reset_lora_parameters, *each) for each in ways.items()]


def trainable_copies(model: nn.Module) -> Iterator[tuple[nn.Module, nn.Module]]:
    """Yields each copy that PEFT's `modules_to_save` has made, with its original."""
    wrapper: Any
    for wrapper in model.modules():
        if _is_a(wrapper, "peft.utils.other", "ModulesToSaveWrapper"):
            yield from (
                (each, wrapper.original_module) for each in wrapper.modules_to_save.values()
            )
