"""Builds the models that a config.json describes, without weights. It runs no custom code."""

import copy
import importlib.util
import json
from collections.abc import Iterator
from typing import Any

import torch

from shardq8.checkpoint.format.model_folder import DIFFUSERS_CLASS
from shardq8.checkpoint.store.folders import WeightFiles
from shardq8.checkpoint.store.location import Location


class ModelConfig:
    def __init__(self, file: Location | None) -> None:
        """Without a file, or without the library that knows its model, it describes no model."""
        self._file, self._settings = file, {}
        if file is not None and file.is_file():
            try:
                self._settings = dict(json.loads(file.read()))
            except (RecursionError, TypeError, ValueError) as error:
                raise ValueError(f"{file} is no config in JSON ({error}).") from None
        is_diffusers = DIFFUSERS_CLASS in self._settings
        self.names = WeightFiles.DIFFUSERS if is_diffusers else WeightFiles.TRANSFORMERS
        self.of_transformers = None if is_diffusers else self._read_by_transformers()

    def empty_models(self) -> Iterator[Any]:
        """Yields on the meta device each model that takes this config."""
        if self.of_transformers is not None:
            yield from _models_of_transformers(self.of_transformers)
        elif self.names is WeightFiles.DIFFUSERS and importlib.util.find_spec("diffusers"):
            yield from self._model_of_diffusers()

    def _read_by_transformers(self) -> Any:
        kind, is_custom = self._settings.get("model_type"), "auto_map" in self._settings
        if is_custom or not isinstance(kind, str) or not importlib.util.find_spec("transformers"):
            return None
        from transformers import CONFIG_MAPPING

        try:
            return (
                CONFIG_MAPPING[kind].from_dict(self._settings) if kind in CONFIG_MAPPING else None
            )
        except Exception as error:
            raise ValueError(f"transformers cannot read {self._file} ({error}).") from None

    def _model_of_diffusers(self) -> Iterator[Any]:
        import diffusers

        cls: Any = getattr(diffusers, str(self._settings[DIFFUSERS_CLASS]), None)
        if diffusers.ModelMixin in getattr(cls, "__mro__", ()):
            try:
                with torch.device("meta"):
                    model = cls.from_config(self._settings)
            except Exception as error:
                raise ValueError(f"diffusers cannot read {self._file} ({error}).") from None
            yield model


def _models_of_transformers(config: Any) -> Iterator[Any]:
    """Those that the config names come first."""
    name = type(config).__module__.replace(".configuration_", ".modeling_")
    members = vars(importlib.import_module(name)).values() if importlib.util.find_spec(name) else ()
    classes = [each for each in members if getattr(each, "config_class", None) is type(config)]
    for cls in sorted(classes, key=lambda each: each.__name__ not in (config.architectures or ())):
        try:
            with torch.device("meta"):
                model = cls(copy.deepcopy(config))
        except Exception:  # a head may need settings or packages that this model has no use for
            continue
        if next(model.parameters(), None) is not None:
            yield model
