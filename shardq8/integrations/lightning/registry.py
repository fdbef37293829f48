"""Makes `strategy="shardq8"` known to whichever Lightning packages have been imported."""

import functools
import importlib
import sys
from typing import Any

_PACKAGES = (
    ("lightning.pytorch.strategies", "StrategyRegistry", "shardq8"),
    ("pytorch_lightning.strategies", "StrategyRegistry", "shardq8.pytorch_lightning"),
    ("lightning.fabric.strategies", "STRATEGY_REGISTRY", "shardq8.fabric"),
)
NAMES = {"shardq8": 1, "shardq8_stage_2": 2}


def register_names() -> None:
    for package, attribute, ours in _PACKAGES:
        registry = getattr(sys.modules.get(package), attribute, None)
        if registry is not None:
            register(registry, functools.partial(_build, ours))


def register(registry: Any, factory: Any) -> None:
    for name, stage in NAMES.items():
        description = f"Sharded 8-bit optimizer state, stage {stage}"
        registry.register(name, factory, description=description, override=True, stage=stage)


def _build(module: str, stage: int) -> Any:
    return importlib.import_module(module).ShardQ8Strategy(stage=stage)
