"""`convert --adapter`, which writes a checkpoint's adapter for `PeftModel.from_pretrained`.

A checkpoint lacks the adapter's settings, such as its scale. So the model is built again from its
two configs on the meta device, and PEFT picks what to write from the checkpoint's weights.
"""

import copy
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor

from shardq8.checkpoint.export import model_files, saving
from shardq8.checkpoint.format.model_folder import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Weight
from shardq8.checkpoint.store.location import Location
from shardq8.comm.group import Group
from shardq8.parallel.unread import Unread


class Adapter:
    def __init__(self, path: str) -> None:
        from peft import get_peft_config

        given = Location.of(path)
        self.config_file = given / ADAPTER_CONFIG if given.is_folder() else given
        if not self.config_file.is_file():
            raise FileNotFoundError(
                f"{self.config_file} does not exist. Build the model as for training, and call "
                '`model.peft_config["default"].save_pretrained(FOLDER)`.'
            )
        try:
            settings = json.loads(self.config_file.read()) | {"inference_mode": False}
            self._config = get_peft_config(settings)
        except Exception as error:
            raise ValueError(
                f"{self.config_file} is no adapter's config that this PEFT can read ({error!r}). "
                f"Pass an {ADAPTER_CONFIG}."
            ) from None

    def would_replace(self, output: Location) -> bool:
        config = output / ADAPTER_CONFIG
        has_other_config = config.is_file() and config.resolved() != self.config_file.resolved()
        return has_other_config or (output / ADAPTER_WEIGHTS).is_file()

    def attached_to(self, models: Iterable[Any]) -> Iterator[Any]:
        """Yields each empty model as `get_peft_model` and as `add_adapter` would leave it."""
        from peft import get_peft_model

        refusals, has_yielded = [], False
        for model in models:
            model.name_or_path = self._config.base_model_name_or_path  # which PEFT copies back
            for attach in (get_peft_model, _add_adapter):
                try:
                    attached = self._attached(attach, copy.deepcopy(model))
                except Exception as error:  # the adapter may be for another head
                    refusals.append(f"{type(model).__name__}: {error}")
                    continue
                has_yielded = True
                yield attached
        if not has_yielded:
            raise ValueError(
                f"PEFT cannot add the adapter of {self.config_file} to the model of --config "
                f"({next(iter(refusals), 'it has no class')}). Pass the configs that you trained "
                "with."
            )

    def _attached(self, attach: Callable[[Any, Any], Any], model: Any) -> Any:
        """PiSSA and its kin compute their first values from weights that this model lacks."""
        config = copy.deepcopy(self._config)
        start = getattr(config, "init_lora_weights", None)
        if isinstance(start, str):
            config.init_lora_weights = True
        model = attach(model, config)
        if isinstance(start, str):  # from_pretrained must change the base weights in the same way
            model.peft_config["default"].init_lora_weights = start
        return model


def _add_adapter(model: Any, config: Any) -> Any:
    model.add_adapter(config)
    return model


def optional_names(model: Any) -> set[str]:
    """Returns the frozen weights, which many jobs leave out of their checkpoints.

    After `add_adapter` they are needed, since nothing else shows where the model's names begin.
    """
    return _frozen_names(model) if model_files.peft_base(model) else set()


def _frozen_names(model: Any) -> set[str]:
    weights = model.state_dict(keep_vars=True)
    return {name for name, each in weights.items() if not each.requires_grad}


def write(output: str, model: Any, weights: Mapping[str, Weight]) -> None:
    """Reads only the weights that PEFT asks for."""
    state = {n: w if isinstance(w, Tensor) else Unread.of(w, w.dtype) for n, w in weights.items()}
    # A prompt is saved from the model itself, which may have to compute it.
    trained = {name: state[name].detach() for name in state.keys() - _frozen_names(model)}
    model.load_state_dict(trained, strict=False, assign=True)
    saving.save_adapter(output, model.eval(), Group(alone=True), {"state_dict": state})
