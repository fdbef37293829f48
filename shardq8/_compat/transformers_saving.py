"""The private names by which transformers decides what `save_pretrained` writes."""

from typing import Any

from torch import Tensor

from shardq8._compat.library import Library

_library = Library("transformers")
_FEATURE = "the safetensors layout"


@_library.needed_for(_FEATURE)
def keys_never_saved(model: Any) -> set[str]:
    return set(model._keys_to_ignore_on_save or ())


@_library.needed_for(_FEATURE)
def has_adapter(model: Any) -> bool:
    """Says whether `add_adapter` was called, after which only the adapter is saved."""
    return bool(model._hf_peft_config_loaded)


def in_original_format(model: Any, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Renames, splits and joins weights into the form that the model's files have on the Hub."""
    from transformers import core_model_loading

    _library.require(core_model_loading, "revert_weight_conversion", feature=_FEATURE)
    return core_model_loading.revert_weight_conversion(model, weights)
