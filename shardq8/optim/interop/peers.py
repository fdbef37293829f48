"""Other libraries' classes whose update is that of one of our rules. This imports none of them."""

from collections.abc import Callable
from typing import Any

from shardq8.errors import NoCounterpartError

Translation = tuple[str, dict[str, Any]]
"""The name of a rule, and the settings that its param groups lack."""


def _refuse(optimizer: Any, **unsupported: bool) -> None:
    for group in optimizer.param_groups:
        for name, value in unsupported.items():
            if name in group and bool(group[name]) == value:
                raise NoCounterpartError(f"shardq8 has no counterpart of {name}={value}.")


def _adam(is_decoupled: object) -> Translation:
    return "adamw" if is_decoupled else "adam", {"decoupled_weight_decay": bool(is_decoupled)}


def _torchao(optimizer: Any) -> Translation:
    return _adam(optimizer.is_adamw)


def _fused_adam(optimizer: Any) -> Translation:
    _refuse(optimizer, bias_correction=False)
    return _adam(optimizer.adam_w_mode)


def _timm_adamw(optimizer: Any) -> Translation:
    _refuse(optimizer, caution=True, corrected_weight_decay=True)
    return _adam(True)


def _timm_lion(optimizer: Any) -> Translation:
    _refuse(optimizer, caution=True, corrected_weight_decay=True)
    return "lion", {}


_TORCHAO = [f"{rule}{form}" for rule in ("Adam", "AdamW") for form in ("8bit", "4bit", "Fp8")]
_TRANSLATORS: dict[str, Callable[[Any], Translation]] = {
    **{f"torchao.optim.adam.{name}": _torchao for name in (*_TORCHAO, "_AdamW")},
    "deepspeed.ops.adam.fused_adam.FusedAdam": _fused_adam,
    "timm.optim.adamw.AdamWLegacy": _timm_adamw,
    "timm.optim.lion.Lion": _timm_lion,
}


def translator(cls: type) -> Callable[[Any], Translation] | None:
    return _TRANSLATORS.get(f"{cls.__module__}.{cls.__qualname__}")
