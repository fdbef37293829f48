"""Every private name of transformers and Accelerate that shardq8 uses. This imports neither."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from torch import nn

from shardq8._compat.library import Library

_for_accelerators = Library("accelerate").needed_for("shardq8.transformers")


@_for_accelerators
def prepared_optimizers(accelerator: Any) -> list[Any]:
    return accelerator._optimizers


@_for_accelerators
def prepared_models(accelerator: Any) -> list[nn.Module]:
    return accelerator._models


@_for_accelerators
def prepared_schedulers(accelerator: Any) -> list[Any]:
    return accelerator._schedulers


@contextmanager
def optimizers_hidden(accelerator: Any) -> Iterator[list[Any]]:
    """Inside, `save_state` and `load_state` leave the optimizers out."""
    optimizers, accelerator._optimizers = prepared_optimizers(accelerator), []
    try:
        yield optimizers
    finally:
        accelerator._optimizers = optimizers


def forget_preparation(module: nn.Module) -> None:
    """An Accelerator does nothing to a module with this mark, and would not wrap it in DDP."""
    vars(module).pop("_is_accelerate_prepared", None)


def require_trainer_internals(trainer_class: type) -> None:
    """If one were renamed, our override would never run, and one rank's state would be saved."""
    Library("transformers").require(
        trainer_class,
        *("_inner_training_loop", "_get_output_dir", "_save_checkpoint", "_save_rng_state"),
        *("_save_optimizer_and_scheduler", "_load_optimizer_and_scheduler"),
        feature="shardq8.transformers",
    )


class TrainerInternals:
    """Comes before Trainer in a class's bases, and gives its private methods names of ours.

    No public hook can take the place of the Trainer's own saving and loading of the optimizer.
    """

    def _around_run(self) -> AbstractContextManager[None]:
        return nullcontext()

    def _around_save(self, checkpoint: Path) -> AbstractContextManager[None]:
        return nullcontext()

    def _before_last_file(self, checkpoint: Path) -> None:
        """Rank 0 writes the file that marks the save as finished once this returns."""

    def _save_state(self, checkpoint: Path) -> None:
        self._next._save_optimizer_and_scheduler(str(checkpoint))

    def _load_state(self, checkpoint: Path) -> None:
        self._next._load_optimizer_and_scheduler(str(checkpoint))

    def _inner_training_loop(self: Any, *args: Any, **kwargs: Any) -> Any:
        with self._around_run():  # `auto_find_batch_size` makes several runs of one `train`
            return self._next._inner_training_loop(*args, **kwargs)

    def _save_checkpoint(self: Any, model: nn.Module, trial: Any) -> None:
        folder = Path(self._get_output_dir(trial), f"checkpoint-{self.state.global_step}")
        with self._around_save(folder):
            self._next._save_checkpoint(model, trial)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        self._save_state(Path(output_dir))

    def _save_rng_state(self, output_dir: str) -> None:
        self._next._save_rng_state(output_dir)
        self._before_last_file(Path(output_dir))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is not None:
            self._load_state(Path(checkpoint))

    @property
    def _next(self) -> Any:
        return super()
