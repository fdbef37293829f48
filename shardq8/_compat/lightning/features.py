"""The private names of Lightning that each feature needs, so that a rename stops only that one.

Most are overridden or assigned, where a rename would raise nothing by itself.
"""

import importlib
import warnings
from typing import Any, NamedTuple

from shardq8._compat.library import Library, UnsupportedVersionError

LIGHTNING = Library("lightning", "pytorch_lightning")


class Feature(NamedTuple):
    name: str
    needs: dict[str, str]
    """Maps the path from the Trainer to an object to the names that this object must have."""


_BATCHES = "fit_loop.epoch_loop"
RESUMING = Feature(
    "resuming where the data stopped",
    {
        "fit_loop": "run setup_data on_run_start on_advance_end on_iteration_done is_resuming "
        "_restart_stage _combined_loader _data_fetcher _last_train_dl_reload_epoch _can_stop_early "
        "_load_combined_loader_states _combined_loader_states_to_load",
        _BATCHES: "on_run_start on_advance_end update_lr_schedulers _should_check_val_fx _results "
        "_should_accumulate _num_ready_batches_reached _is_training_done _batches_that_stepped",
        f"{_BATCHES}._results": "log update_metrics",
        f"{_BATCHES}.val_loop": "run setup_data _on_evaluation_end _combined_loader _data_fetcher "
        "_last_val_dl_reload_epoch",
        "_logger_connector": "on_batch_end _callback_metrics",
    },
)
SIGNALS = Feature(
    "stopping all ranks at one step on a signal",
    {
        "": "_run_stage",
        "_signal_connector": "_slurm_sigusr_handler_fn _sigterm_notifier_fn received_sigterm",
        "fit_loop": "on_advance_end on_run_end _can_stop_early",
        _BATCHES: "on_advance_end _broadcast_sigterm_tensor _is_training_done",
    },
)
AGREEING_ON_A_PATH = Feature(
    "resuming from a checkpoint that only rank 0 finds", {"_checkpoint_connector": "resume_start"}
)


def _require(trainer: Any, feature: Feature) -> None:
    for path, names in feature.needs.items():
        owner = trainer
        for step in filter(None, path.split(".")):
            LIGHTNING.require(owner, step, feature=feature.name)
            owner = getattr(owner, step)
        LIGHTNING.require(owner, *names.split(), feature=feature.name)
    if feature is RESUMING:
        combined = module_of(trainer, "utilities").CombinedLoader([[], []], "max_size_cycle")
        LIGHTNING.require(iter(combined), "_flattened", "_mode", "_iterator", feature=feature.name)
        LIGHTNING.require(combined._iterator, "_idx", "_consumed", feature=feature.name)


def has(trainer: Any, feature: Feature) -> bool:
    """Warns if Lightning lacks a feature's names. The job then goes on as it would under DDP."""
    try:
        _require(trainer, feature)
    except UnsupportedVersionError as error:
        if trainer.is_global_zero:
            warnings.warn(f"{error} Training goes on without that.", stacklevel=1)
        return False
    return True


def module_of(trainer: Any, name: str) -> Any:
    """Returns one of Lightning's modules, under the name by which this Trainer was imported."""
    package, _, _ = type(trainer.fit_loop).__module__.partition(".loops")
    return importlib.import_module(f"{package}.{name}")
