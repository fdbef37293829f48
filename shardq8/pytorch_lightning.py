"""The strategy and the callbacks for programs that `import pytorch_lightning`."""

from pytorch_lightning.callbacks import Callback, ModelCheckpoint
from pytorch_lightning.strategies import DDPStrategy

from shardq8._compat.lightning import model_checkpoints
from shardq8.callbacks.checkpoint import CheckpointPolicy
from shardq8.callbacks.state_size import StateSizeReporter
from shardq8.integrations.lightning import registry
from shardq8.integrations.lightning.saving import paths
from shardq8.integrations.lightning.trainer import TrainerStrategy

__all__ = ["QuantizedCheckpoint", "ShardQ8Strategy", "StateSizeMonitor"]


class ShardQ8Strategy(TrainerStrategy, DDPStrategy):  # type: ignore[misc]
    """See `shardq8.ShardQ8Strategy`."""

    strategy_name = "shardq8"


class QuantizedCheckpoint(CheckpointPolicy, ModelCheckpoint):  # type: ignore[misc]
    """See `shardq8.callbacks.QuantizedCheckpoint`."""


class StateSizeMonitor(StateSizeReporter, Callback):  # type: ignore[misc]
    """See `shardq8.callbacks.StateSizeMonitor`."""


registry.register_names()
model_checkpoints.find_last_at_urls(ModelCheckpoint, paths.last_checkpoints_at_url)
