"""Lightning callbacks."""

from lightning.pytorch.callbacks import Callback, ModelCheckpoint

from shardq8.callbacks.checkpoint import CheckpointPolicy
from shardq8.callbacks.state_size import StateSizeReporter
from shardq8.integrations.lightning import registry

__all__ = ["QuantizedCheckpoint", "StateSizeMonitor"]


class QuantizedCheckpoint(CheckpointPolicy, ModelCheckpoint):
    """A ModelCheckpoint that chooses the layout, and can save in the background."""


class StateSizeMonitor(StateSizeReporter, Callback):
    """Prints a table of the optimizers' state size, and logs it to the Trainer's loggers."""


registry.register_names()
