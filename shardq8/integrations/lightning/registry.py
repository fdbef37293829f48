"""Makes `strategy="shardq8"` known to whichever Lightning packages have been imported."""

import functools
import importlib
import itertools
import sys
from typing import Any

_PACKAGES = (
    ("lightning.pytorch.strategies", "StrategyRegistry", "shardq8"),
    ("pytorch_lightning.strategies", "StrategyRegistry", "shardq8.pytorch_lightning"),
    ("lightning.fabric.strategies", "STRATEGY_REGISTRY", "shardq8.fabric"),
)
_STAGES = {"shardq8": 1, "shardq8_stage_2": 2, "shardq8_stage_3": 3}
_ENDINGS = {
    "": {},
    "_find_unused_parameters_true": {"find_unused_parameters": True},
    "_find_unused_parameters_false": {"find_unused_parameters": False},
}


def register_names() -> None:
    for package, attribute, ours in _PACKAGES:
        registry = getattr(sys.modules.get(package), attribute, None)
        if registry is not None:
            register(registry, functools.partial(_build, ours))


def register(registry: Any, factory: Any) -> None:
    for (name, stage), (ending, options) in itertools.product(_STAGES.items(), _ENDINGS.items()):
        description = f"Sharded 8-bit optimizer state, stage {stage}"
        registry.register(
            name + ending, factory, description, override=True, stage=stage, **options
        )


def _build(module: str, **options: Any) -> Any:
    return importlib.import_module(module).ShardQ8Strategy(**options)
