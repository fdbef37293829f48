"""Sharded 8-bit optimizer state for PyTorch and Lightning.

The names in `__all__`, and those in `shardq8.callbacks`, `shardq8.deepspeed`, `shardq8.fabric`,
`shardq8.pytorch_lightning` and `shardq8.transformers`, are the public interface. Everything else is
private.
"""

from typing import TYPE_CHECKING, Any

from shardq8._version import __version__
from shardq8.checkpoint.load import load
from shardq8.checkpoint.save import save
from shardq8.errors import CheckpointError, LoneCallError
from shardq8.integrations.lightning.registry import register_names as _register_names
from shardq8.nn import StableEmbedding
from shardq8.optim import classes as _classes
from shardq8.optim.classes import *  # noqa: F403
from shardq8.optim.convert import convert
from shardq8.optim.export import export_state_dict
from shardq8.optim.moments import moments
from shardq8.optim.size import state_size
from shardq8.parallel.gathered import gathered
from shardq8.parallel.setup import shard
from shardq8.quantization import dequantize, quantize

if TYPE_CHECKING:
    from shardq8.integrations.lightning.strategy import ShardQ8Strategy

__all__ = [
    "CheckpointError",
    "LoneCallError",
    "ShardQ8Strategy",
    "StableEmbedding",
    "__version__",
    "convert",
    "dequantize",
    "export_state_dict",
    "gathered",
    "load",
    "moments",
    "quantize",
    "save",
    "shard",
    "state_size",
]
__all__ += _classes.__all__

_register_names()


def __getattr__(name: str) -> Any:
    """Lightning takes seconds to import, so it is loaded only for those who use it."""
    if name == "ShardQ8Strategy":
        from shardq8.integrations.lightning.strategy import ShardQ8Strategy

        return ShardQ8Strategy
    raise AttributeError(f"module 'shardq8' has no attribute {name!r}")
