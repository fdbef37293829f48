from typing import Any

from shardq8._compat.lightning.model_checkpoints import CheckpointInternals
from shardq8.checkpoint import save
from shardq8.checkpoint.background import BACKGROUND
from shardq8.checkpoint.store.location import Location
from shardq8.comm import side_group
from shardq8.comm.group import Group
from shardq8.integrations.lightning.saving import paths, save_call
from shardq8.integrations.lightning.trainer import TrainerStrategy
from shardq8.optim.optimizer import Optimizer8bit


class CheckpointPolicy(CheckpointInternals):
    """Decides when and how to save. The strategy does the writing."""

    _link, _find_at_url = paths.link, paths.last_checkpoints_at_url

    def __init__(
        self, *args: Any, layout: str | None = None, background: bool = False, **kwargs: Any
    ) -> None:
        """Takes ModelCheckpoint's arguments, and two more.

        Args:
            layout: "single" or "sharded". None takes the strategy's `checkpoint_layout`.
            background: Train on while the files are written. It needs the sharded layout.
        """
        if layout is not None:
            save.check_layout(layout, background)
        super().__init__(*args, **kwargs)
        self.layout, self.background = layout, background
        self._loggers_due = False

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if isinstance(trainer.strategy, TrainerStrategy):
            layout = self.layout or trainer.strategy.checkpoint_layout
            save.check_layout(layout, self.background)
            save_call.check_io(trainer.strategy, layout)
            if self.background and stage == "fit" and trainer.world_size > 1:
                side_group.connect(Group(home=trainer.strategy.root_device))
        elif stage == "fit" and (self.background or self.layout == "sharded"):
            raise ValueError("The sharded layout needs Trainer(strategy=ShardQ8Strategy()).")
        super().setup(trainer, pl_module, stage)
        if stage == "fit" and self.dirpath:
            Location.of(self.dirpath).require_bucket()  # now, and not after hours of training

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        super().on_fit_start(trainer, pl_module)
        quantized = any(isinstance(each, Optimizer8bit) for each in trainer.optimizers)
        if not quantized and not isinstance(trainer.strategy, TrainerStrategy):
            raise ValueError(
                "QuantizedCheckpoint saves the state as the optimizer holds it, and this one is "
                "not quantized. Use Trainer(strategy=ShardQ8Strategy()), or ModelCheckpoint."
            )

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        """Takes over the list of best checkpoints from a job that used ModelCheckpoint."""
        states = checkpoint.get("callbacks", {})
        plain = self.state_key.replace(type(self).__qualname__, "ModelCheckpoint", 1)
        taken = any(callback.state_key == plain for callback in trainer.callbacks)
        if self.state_key not in states and plain in states and not taken:
            self.load_state_dict(states[plain])

    def _save(self, trainer: Any, path: str) -> None:
        with save_call.saving_as(self.layout, self.background):
            trainer.save_checkpoint(path, self.save_weights_only)
        self._loggers_due = True

    def file_exists(self, filepath: Any, trainer: Any) -> bool:
        # Asked first, since a save may finish between the two questions.
        pending = Location.of(filepath).path in BACKGROUND.paths
        on_disk = super().file_exists(filepath, trainer)
        return on_disk or bool(self.background and trainer.strategy.broadcast(pending))

    def on_train_batch_start(self, trainer: Any, *args: Any, **kwargs: Any) -> None:
        super().on_train_batch_start(trainer, *args, **kwargs)
        self._announce(trainer)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        super().on_train_end(trainer, pl_module)
        BACKGROUND.wait()
        self._announce(trainer)

    def _announce(self, trainer: Any) -> None:
        """Loggers upload what they are told of, so they hear only of finished checkpoints."""
        if self._loggers_due and not BACKGROUND.paths:
            self._loggers_due = False
            self._tell_loggers(trainer)
