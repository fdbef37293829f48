"""Sharded 8-bit optimizer state for PyTorch and Lightning.

The names in `__all__`, and those in `shardq8.callbacks`, `shardq8.deepspeed`, `shardq8.fabric` and
`shardq8.pytorch_lightning`, are the public interface. Everything else is private.
"""

from typing import TYPE_CHECKING, Any

from shardq8._version import __version__
from shardq8.checkpoint.api import load, save
from shardq8.distributed.api import shard
from shardq8.integrations.lightning.registry import register_names as _register_names
from shardq8.nn import StableEmbedding
from shardq8.optim.classes import (
    Adagrad8bit,
    Adam8bit,
    AdamW8bit,
    AdEMAMix8bit,
    LAMB8bit,
    LARS8bit,
    Lion8bit,
    RMSprop8bit,
    SGD8bit,
)
from shardq8.optim.convert import convert
from shardq8.optim.export import export_state_dict
from shardq8.optim.saved import CheckpointError
from shardq8.optim.size import state_size
from shardq8.quantization import dequantize, quantize

if TYPE_CHECKING:
    from shardq8.integrations.lightning.strategy import ShardQ8Strategy

__all__ = [
    "AdEMAMix8bit",
    "Adagrad8bit",
    "Adam8bit",
    "AdamW8bit",
    "CheckpointError",
    "LAMB8bit",
    "LARS8bit",
    "Lion8bit",
    "RMSprop8bit",
    "SGD8bit",
    "ShardQ8Strategy",
    "StableEmbedding",
    "__version__",
    "convert",
    "dequantize",
    "export_state_dict",
    "load",
    "quantize",
    "save",
    "shard",
    "state_size",
]

_register_names()


def __getattr__(name: str) -> Any:
    """Lightning takes seconds to import, so it is loaded only for those who use it."""
    if name == "ShardQ8Strategy":
        from shardq8.integrations.lightning.strategy import ShardQ8Strategy

        return ShardQ8Strategy
    raise AttributeError(f"module 'shardq8' has no attribute {name!r}")
