from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy

from shardq8._compat.lightning import model_checkpoints
from shardq8.integrations.lightning import registry
from shardq8.integrations.lightning.saving import paths
from shardq8.integrations.lightning.trainer import TrainerStrategy


class ShardQ8Strategy(TrainerStrategy, DDPStrategy):
    """Converts the optimizers of `configure_optimizers` to 8-bit state, and shards that state."""

    strategy_name = "shardq8"


registry.register_names()
model_checkpoints.find_last_at_urls(ModelCheckpoint, paths.last_checkpoints_at_url)
