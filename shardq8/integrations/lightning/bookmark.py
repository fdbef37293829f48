"""What a Trainer's checkpoint lacks for the run to go on as if it had never stopped.

That is each rank's random number generators, its place in the data, and its latest metrics.
"""

import itertools
import random
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, TypedDict

import numpy as np
import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, SequentialSampler

from shardq8.comm.group import Group
from shardq8.integrations.lightning import private

KEY = "shardq8_bookmark"


class Bookmark(TypedDict):
    mid_epoch: bool
    should_stop: bool
    loaded_in_epoch: float
    """When `train_dataloader` was last called."""
    ranks: list[dict[str, Any]]


def make(trainer: Any, group: Group, mid_epoch: bool) -> Bookmark:
    """A collective. Only rank 0's result is whole."""
    loops = private.FitLoops(trainer)
    metrics = trainer.callback_metrics  # which may reduce them over the ranks
    with group.together():
        own = {
            "random": _random_states(trainer.strategy.root_device),
            "loaders": loops.loader_states(),
            "metrics": {
                name: each.cpu() for name, each in metrics.items() if torch.is_tensor(each)
            },
        }
    return Bookmark(
        mid_epoch=mid_epoch,
        should_stop=bool(trainer.should_stop),
        loaded_in_epoch=loops.loaded_in_epoch,
        ranks=group.collect(own),
    )


def resuming(mark: Bookmark, trainer: Any, group: Group) -> AbstractContextManager[None]:
    """Enter it before the fit loop runs. With another number of ranks, their parts are left out."""
    loops, device = private.FitLoops(trainer), trainer.strategy.root_device
    own = mark["ranks"][group.rank] if len(mark["ranks"]) == group.size else None
    if own:
        loops.drop_saved_loader_states()  # which are rank 0's

    def restore() -> bool:
        trainer.should_stop, loops.loaded_in_epoch = mark["should_stop"], mark["loaded_in_epoch"]
        metrics = (own or mark["ranks"][0])["metrics"]
        trainer.callback_metrics.update({name: each.to(device) for name, each in metrics.items()})
        if not own:
            return False
        stateless = loops.batches_taken_from_stateless_loaders() if mark["mid_epoch"] else []
        skippable = [(loader, count) for loader, count in stateless if _has_indices(loader)]
        if skippable or own["loaders"]:
            with ExitStack() as stack:
                for loader, count in skippable:
                    stack.enter_context(_skipping(loader, count))
                loops.restart_loaders(own["loaders"])
        _set_random_states(own["random"], device)
        return all(_repeats_its_order(loader) for loader, _ in stateless)

    return loops.resuming_seamlessly(mark["mid_epoch"], restore)


def _has_indices(loader: object) -> bool:
    return isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)


def _repeats_its_order(loader: Any) -> bool:
    """Whether the epoch's number is known to decide it alone."""
    if not _has_indices(loader):
        return False
    sampler = getattr(loader.batch_sampler or loader, "sampler", None)
    return type(sampler) in (SequentialSampler, DistributedSampler)


class _SkipOnce:
    """A sampler whose first pass starts late. Persistent workers keep it for later epochs."""

    def __init__(self, sampler: Iterable[Any], count: int) -> None:
        self._sampler, self._count = sampler, count

    def __iter__(self) -> Iterator[Any]:
        count, self._count = self._count, 0
        yield from itertools.islice(self._sampler, count, None)

    def __len__(self) -> int:
        return len(self._sampler)  # type: ignore[arg-type]


@contextmanager
def _skipping(loader: DataLoader[Any], batches: int) -> Iterator[None]:
    """An iterator made inside passes over the indices of those batches, and loads none of them."""
    name = "sampler" if loader.batch_sampler is None else "batch_sampler"
    sampler = getattr(loader, name)
    vars(loader)[name] = _SkipOnce(sampler, batches)  # DataLoader refuses an assignment
    try:
        yield
    finally:
        vars(loader)[name] = sampler


def _random_states(device: torch.device) -> dict[str, Any]:
    """In types that `weights_only` loads."""
    name, keys, *rest = np.random.get_state()
    states = {
        "python": random.getstate(),
        "numpy": (name, np.asarray(keys).tolist(), *rest),
        "cpu": torch.get_rng_state(),
    }
    if device.type != "cpu":
        states[device.type] = torch.get_device_module(device).get_rng_state(device)
    return states


def _set_random_states(states: dict[str, Any], device: torch.device) -> None:
    random.setstate(states["python"])
    np.random.set_state(states["numpy"])
    torch.set_rng_state(states["cpu"])
    if device.type != "cpu" and device.type in states:
        torch.get_device_module(device).set_rng_state(states[device.type], device)
