"""Reads and sets the global generators, with what decides how much validation draws from them."""

from typing import Any, TypedDict

from shardq8.integrations.lightning import generators, private_data


class Randomness(TypedDict):
    generators: generators.States
    has_validation_workers: bool
    """A DataLoader draws a seed for each pass, but for persistent workers only for the first."""
    validation_loaded_in_epoch: float | None


def read(trainer: Any) -> Randomness:
    validation = private_data.ValidationLoaders(trainer)
    return Randomness(
        generators=generators.of_process(trainer.strategy.root_device),
        has_validation_workers=any(map(private_data.has_live_workers, validation.loaders)),
        validation_loaded_in_epoch=validation.loaded_in_epoch,
    )


def write(trainer: Any, saved: Randomness) -> None:
    validation = private_data.ValidationLoaders(trainer)
    if saved["has_validation_workers"]:
        validation.set_up()
        for loader in validation.loaders:
            is_persistent = getattr(loader, "persistent_workers", False)
            if is_persistent and not private_data.has_live_workers(loader):
                iter(loader)
    if saved["validation_loaded_in_epoch"] is not None:
        validation.loaded_in_epoch = saved["validation_loaded_in_epoch"]
    generators.set_in_process(saved["generators"], trainer.strategy.root_device)
