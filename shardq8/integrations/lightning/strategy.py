from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy

from shardq8.integrations.lightning import private_checkpoints, registry
from shardq8.integrations.lightning.trainer import TrainerStrategy


class ShardQ8Strategy(TrainerStrategy, DDPStrategy):
    """Converts the optimizers of `configure_optimizers` to 8-bit state, and shards that state."""

    strategy_name = "shardq8"


registry.register_names()
private_checkpoints.find_last_at_urls(ModelCheckpoint)
