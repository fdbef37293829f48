"""The Trainer's data loaders: Lightning's fetcher and CombinedLoader, and torch's workers."""

import multiprocessing
from collections.abc import Callable, Sequence
from multiprocessing.synchronize import Event
from typing import Any

from torch.utils.data import DataLoader

from shardq8._compat.lightning.overrides import Overrides


def iterates_as_torchs(loader: object) -> bool:
    """Whether it is a DataLoader, and no subclass has changed how it makes its iterator."""
    return isinstance(loader, DataLoader) and all(
        getattr(type(loader), name, None) is getattr(DataLoader, name, None)
        for name in ("__iter__", "_get_iterator", "_index_sampler")
    )


def has_live_workers(loader: object) -> bool:
    """Whether it is a DataLoader whose persistent workers have been started."""
    return getattr(loader, "persistent_workers", False) and loader._iterator is not None  # type: ignore[attr-defined]


def is_this_worker_dismissed() -> bool:
    """Whether the loader has set the event by which it shuts this worker process down."""
    arguments = multiprocessing.current_process()._args  # type: ignore[attr-defined]
    return any(each.is_set() for each in arguments if isinstance(each, Event))


def sampler_wrapped_by(sampler: Any) -> Any:
    """Returns the user's sampler inside Lightning's DistributedSamplerWrapper, or None."""
    return getattr(sampler.dataset, "_sampler", None)


class _StandIn:
    """The fetcher iterates over this, so that the CombinedLoader keeps the user's own loaders."""

    def __init__(self, combined: Any, loaders: Sequence[Any], before: Callable[[], None]) -> None:
        self.combined, self._loaders, self._before_fetch = combined, loaders, before
        self.next_start: tuple[int, list[bool]] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _itself, (self.combined,)

    def __len__(self) -> int:
        return len(self.combined)

    def __iter__(self) -> "_StandIn":
        own, self.combined._flattened = self.combined._flattened, self._loaders
        try:
            iter(self.combined)
        finally:
            self.combined._flattened = own
        if self.next_start:
            iterator = self.combined._iterator
            (iterator._idx, ended), self.next_start = self.next_start, None
            if ended:
                iterator._consumed = list(ended)
        return self

    def __next__(self) -> Any:
        self._before_fetch()
        return next(self.combined)

    def reset(self) -> None:
        self.combined.reset()


def _itself(combined: Any) -> Any:
    return combined


class TrainingLoaders:
    """The loaders of the fit loop, and the fetcher that takes batches from them."""

    def __init__(self, trainer: Any) -> None:
        self._loop = trainer.fit_loop

    def on_setup(self, wrapper: Callable[..., None]) -> Overrides:
        return Overrides().add(self._loop, setup_data=wrapper)

    def set_up(
        self,
        setup_data: Callable[[], None],
        follow: Callable[[list[Any]], Sequence[Any]],
        before_fetch: Callable[[], None],
    ) -> bool:
        """Runs Lightning's `setup_data`, and returns whether that made new loaders.

        The fetcher then iterates over what `follow` gives for them. Lightning starts a pass
        before we can step in, so those must seem empty at first. The caller starts the real one.
        """
        made: list[tuple[list[Any], Sequence[Any]]] = []

        def before_first_pass(_: Callable[[], None]) -> None:
            combined = self._loop._combined_loader
            made.append((combined.flattened, follow(combined.flattened)))
            combined._flattened = made[0][1]

        try:
            with Overrides().add(self._loop, _load_combined_loader_states=before_first_pass):
                setup_data()
        finally:
            if made:
                self._loop._combined_loader._flattened = made[0][0]
        if made:
            stand_in = _StandIn(self._loop._combined_loader, made[0][1], before_fetch)
            self._loop._data_fetcher.setup(stand_in)
        return bool(made)

    def start_pass(self, index: int = 0, ended: Sequence[bool] = ()) -> None:
        """Starts a pass after `index` batches. `ended` marks the loaders that have cycled."""
        fetcher = self._loop._data_fetcher
        fetcher.combined_loader.next_start = index, list(ended)
        iter(fetcher)
        fetcher.fetched += index

    @property
    def index(self) -> int:
        iterator = self._loop._combined_loader._iterator
        return iterator._idx if iterator is not None else 0

    @property
    def ended(self) -> list[bool]:
        return list(getattr(self._loop._combined_loader._iterator, "_consumed", ()))

    @property
    def cycles(self) -> bool:
        return self._loop._combined_loader._mode == "max_size_cycle"

    @property
    def ends_with_the_shortest(self) -> bool:
        return self._loop._combined_loader._mode == "min_size"

    @property
    def may_read_ahead(self) -> bool:
        """Without a length, Lightning reads one batch ahead, to know which is the last."""
        return self._loop._data_fetcher.length is None

    @property
    def has_read_ahead(self) -> bool:
        return bool(getattr(self._loop._data_fetcher, "batches", None))

    def take_saved_states(self) -> list[Any]:
        """Takes away the loaders' states that Lightning was going to load, which are rank 0's."""
        states = self._loop._combined_loader_states_to_load if self._loop.restarting else []
        self._loop._combined_loader_states_to_load = []
        return states

    def load_saved_states(self) -> None:
        self._loop._load_combined_loader_states()


class ValidationLoaders:
    def __init__(self, trainer: Any) -> None:
        self._trainer, self._loop = trainer, trainer.fit_loop.epoch_loop.val_loop

    @property
    def loaders(self) -> list[Any]:
        combined = self._loop._combined_loader
        return [] if combined is None else combined.flattened

    def on_setup(self, wrapper: Callable[..., None]) -> Overrides:
        return Overrides().add(self._loop, setup_data=wrapper)

    def end_workers(self) -> None:
        """Ends the workers of loaders that no validation has used, which Lightning would leave."""
        combined, fetcher = self._loop._combined_loader, self._loop._data_fetcher
        if combined is not None and getattr(fetcher, "combined_loader", None) is not combined:
            combined.reset()

    def set_up(self) -> None:
        self._trainer.validating = True
        self._loop.setup_data()
        self._trainer.training = True

    @property
    def loaded_in_epoch(self) -> float:
        return self._loop._last_val_dl_reload_epoch

    @loaded_in_epoch.setter
    def loaded_in_epoch(self, epoch: float) -> None:
        self._loop._last_val_dl_reload_epoch = epoch
