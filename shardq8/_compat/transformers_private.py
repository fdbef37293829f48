"""Every private name of transformers and Accelerate that shardq8 uses. This imports neither."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any
from unittest import mock

from torch import nn

from shardq8._compat.library import Library
from shardq8._compat.torch_private import uncompiled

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
        *("_save", "_move_model_to_device", "_has_mixed_mesh_grads"),
        *("_load_from_checkpoint", "_load_best_model", "_issue_warnings_after_load"),
        feature="shardq8.transformers",
    )


def usual_param_groups() -> AbstractContextManager[Any]:
    """Inside, the Trainer does not give DTensors and plain parameters groups of their own."""
    trainer = sys.modules["transformers.trainer"]
    Library("transformers").require(trainer, "has_mixed_dtensor", feature="shardq8.transformers")
    return mock.patch.object(trainer, "has_mixed_dtensor", return_value=False)


def saves_as_pretrained(model: nn.Module) -> bool:
    """Whether the Trainer would call this model's `save_pretrained`."""
    classes = [sys.modules["transformers"].PreTrainedModel]
    if peft := sys.modules.get("peft"):
        classes.append(peft.PeftModel)
    return isinstance(uncompiled(model), tuple(classes))


class TrainerInternals:
    """Comes before Trainer in a class's bases, and gives its private methods names of ours.

    No public hook can take the place of the Trainer's own saving and loading of the optimizer.
    """

    _weights_folder: str

    def _around_run(self) -> AbstractContextManager[None]:
        return nullcontext()

    def _around_save(self, checkpoint: Path) -> AbstractContextManager[None]:
        return nullcontext()

    def _before_last_file(self, checkpoint: Path) -> None:
        """Rank 0 writes the file that marks the save as finished once this returns."""

    def _shard_instead_of_moving(self, model: nn.Module) -> bool:
        """Returns whether it has sharded the model, which leaves the rows on the device."""
        return False

    def _weights_to_save(self, output_dir: str) -> dict[str, Any] | None:
        """Every rank calls it before the weights are saved. None leaves them to the Trainer."""
        return None

    def _load_renamed_weights(self, folder: str) -> bool:
        """Loads weights whose saved names the Trainer did not know, and returns whether it did."""
        return False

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

    def _move_model_to_device(self, model: nn.Module, device: Any) -> None:
        if not self._shard_instead_of_moving(model):
            self._next._move_model_to_device(model, device)

    def _save(self: Any, output_dir: str | None = None, state_dict: Any = None) -> None:
        if state_dict is None:
            state_dict = self._weights_to_save(output_dir or self.args.output_dir)
        self._next._save(output_dir, state_dict)

    def _has_mixed_mesh_grads(self: Any, model: nn.Module) -> bool:
        """Leaves stage 3's clipping to Accelerate, since the Trainer's own does not unscale."""
        return not self.shardq8.shards_weights and self._next._has_mixed_mesh_grads(model)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        self._save_state(Path(output_dir))

    def _save_rng_state(self, output_dir: str) -> None:
        self._next._save_rng_state(output_dir)
        self._before_last_file(Path(output_dir))

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        self._weights_folder = resume_from_checkpoint
        self._next._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_best_model(self: Any) -> None:
        self._weights_folder = self.state.best_model_checkpoint
        self._next._load_best_model()

    def _issue_warnings_after_load(self, load_result: Any) -> None:
        may_be_renamed = load_result.missing_keys and load_result.unexpected_keys
        if not (may_be_renamed and self._load_renamed_weights(self._weights_folder)):
            self._next._issue_warnings_after_load(load_result)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is not None:
            self._load_state(Path(checkpoint))

    @property
    def _next(self) -> Any:
        return super()
