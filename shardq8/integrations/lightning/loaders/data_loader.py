"""Follows torch's own DataLoader, by standing between its sampler and its workers."""

import itertools
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from shardq8._compat.lightning import fetching
from shardq8.integrations.lightning.loaders import ordering
from shardq8.integrations.lightning.loaders.followed import (
    ANOTHER_ORDER,
    FollowedLoader,
    FollowedStatefulLoader,
    Place,
)
from shardq8.integrations.lightning.loaders.generators import States
from shardq8.integrations.lightning.loaders.ordering import fingerprint
from shardq8.integrations.lightning.loaders.workers import WorkerReports


def follow(loader: Any, world_size: int) -> FollowedLoader:
    if hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict"):
        return FollowedStatefulLoader(loader)
    if not fetching.iterates_as_torchs(loader) or fetching.has_live_workers(loader):
        return FollowedLoader(loader)
    if not isinstance(loader.dataset, IterableDataset):
        return FollowedIndexLoader(loader, world_size)
    return FollowedPersistentStream(loader) if loader.persistent_workers else FollowedLoader(loader)


class _FollowedDataLoader(FollowedLoader):
    """Knows the generators of the workers, which persistent ones carry from pass to pass."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        super().__init__(loader)
        self._sampler_name = "sampler" if loader.batch_sampler is None else "batch_sampler"
        self._prepare_workers({}, None)

    def _prepare_workers(self, at_birth: States, reports: list[States] | None) -> None:
        self._at_birth, self._tap = at_birth, _Tap(getattr(self.loader, self._sampler_name))
        self._reports = WorkerReports(reports or [{}] * self.workers)

    def _start_idle_workers(self, at_birth: States, reports: list[States] | None) -> None:
        self.find_generators()
        self.generators.write_with_process(at_birth)
        self._prepare_workers(at_birth, reports)
        self._iterate_over(lambda _: iter(()))

    def _iterate(self, place: Place) -> Iterator[Any]:
        if fetching.has_live_workers(self.loader):
            place["at_birth"] = self._at_birth
        else:
            self._prepare_workers(place["at_iter"], place.get("reports"))
        return self._iterate_over(self._reader_for(place))

    def _reader_for(self, place: Place) -> Callable[[Iterator[Any]], Iterator[Any]]:
        raise NotImplementedError

    def _iterate_over(self, read: Callable[[Iterator[Any]], Iterator[Any]]) -> Iterator[Any]:
        settings = self._reports.settings_for(self.loader) if self.workers else {}
        with (
            _replaced(self.loader, settings | {self._sampler_name: self._tap}),
            _replaced(self._tap, {"read": read}),
        ):
            return iter(self.loader)

    def _note_workers(self, place: Place, keep_each: bool) -> None:
        """Notes the workers' generators. Call it when torch asks for a pass's first indices."""
        self._reports.begin_pass(keep_each)
        place["reports"] = list(self._reports.latest)

    def _at_anchor(self, saved: Place) -> Place:
        place = super()._at_anchor(saved)
        if saved["workers"] != self.workers:
            place.pop("reports", None)
        if place.pop("at_birth", None) and self.loader.persistent_workers:
            self._start_idle_workers(saved["at_birth"], place.get("reports"))
        return place


class FollowedPersistentStream(_FollowedDataLoader):
    """Follows a loader that has an iterable data set and persistent workers."""

    def copy_of_place(self) -> Place:
        return self.place | Place(latest_reports=list(self._reports.latest))

    def finish(self, saved: Place) -> None:
        if saved["workers"] != self.workers or not saved.keys() >= {"latest_reports", "at_iter"}:
            return
        if any(saved["latest_reports"]) and not saved.get("has_ended"):
            self._repeat(saved)  # the workers were still prefetching, and so drawing
        else:
            self.place = saved.copy()
            at_birth = saved.get("at_birth") or saved["at_iter"]
            self._start_idle_workers(at_birth, saved["latest_reports"])

    def _reader_for(self, place: Place) -> Callable[[Iterator[Any]], Iterator[Any]]:
        def read(placeholders: Iterator[Any]) -> Iterator[Any]:
            self._note_workers(place, keep_each=False)
            yield from placeholders

        return read


class FollowedIndexLoader(_FollowedDataLoader):
    """Jumps to a batch by skipping indices. With n workers it can jump to every n-th batch."""

    kind = "indices"

    def __init__(self, loader: DataLoader[Any], world_size: int) -> None:
        super().__init__(loader)
        self._world_size = world_size
        self._is_in_order = loader.in_order or not self.workers
        self._dealt: list[Any] | None = None

    def deal(self) -> ordering.Deal | None:
        return ordering.describe(self.loader, self._world_size)

    def has_started_over(self, saved: Place) -> bool:
        if saved["kind"] == self.kind and self.place["taken"] == saved["taken"]:
            return False
        return ordering.is_ordered_by_torch(self.loader) or super().has_started_over(saved)

    def resume_with_rest(self, order: ordering.Order, seen: int) -> int | None:
        """Makes the next `iter` give this rank's samples of an order, after the first `seen`.

        Returns the number of its batches, or None if the order cannot be drawn again.
        """
        self._dealt = batches = ordering.rest_for(self.loader, order, seen)
        if batches is None:
            return None
        self._prepared = self._begin(self.new_place() | Place(rest_of=(order, seen)))
        return len(batches)

    def finish(self, saved: Place) -> None:
        is_same = (saved["kind"], saved["workers"]) == (self.kind, self.workers)
        if is_same and self.loader.persistent_workers:
            self._repeat(saved)

    def take(self, batches: Iterator[Any], place: Place) -> Any:
        batch = next(batches)
        place["last"] = self._reader.fingerprints.popleft()
        if place["taken"] + 1 - place["anchor"] == max(self.workers, 1):
            place["anchor"] = place["taken"] + 1
            if self._is_in_order:
                place["reports"] = self._reports.after_next_round()
        return batch

    def before_first_indices(self, place: Place) -> None:
        self._note(place, "at_first")
        self._note_workers(place, keep_each=self._is_in_order)
        # With workers, torch asks while it makes the iterator, when the tap is still in place.
        with _replaced(self.loader, {self._sampler_name: self._tap.sampler}):
            place["deal"] = self.deal()

    def _reader_for(self, place: Place) -> Callable[[Iterator[Any]], Iterator[Any]]:
        self._reader, self._dealt = _IndexReader(self, place, self._dealt), None
        return self._reader.reading

    def _repeat(self, saved: Place) -> tuple[Iterator[Any] | None, str | None]:
        if "rest_of" in saved:
            self._dealt = ordering.rest_for(self.loader, *saved["rest_of"])
        if saved["workers"] != self.workers:
            saved = saved | Place(anchor=saved["taken"])
        place = self._at_anchor(saved)
        batches = self._begin(place)
        if saved["taken"]:
            self._reader.start()
            if self._reader.is_another_order:
                return batches, ANOTHER_ORDER
            for _ in range(saved["taken"] - saved["anchor"]):
                next(batches, None)
        if not self._is_in_order:
            return batches, "has in_order=False"
        is_same = "last" not in saved or place["last"] == saved["last"]
        return batches, None if is_same else ANOTHER_ORDER


class _IndexReader:
    """Gives the indices of one pass, from its anchor on."""

    def __init__(
        self, followed: FollowedIndexLoader, place: Place, dealt: list[Any] | None
    ) -> None:
        self._followed, self._place, self._dealt = followed, place, dealt
        self._indices: Iterator[Any] = iter(())
        self._ahead: list[Any] | None = None
        self.fingerprints: deque[int] = deque()
        """These stand for the batches that the loader has asked for, and not yet given."""
        self.is_another_order = False

    def reading(self, indices: Iterator[Any]) -> "_IndexReader":
        self._indices = indices if self._dealt is None else iter(self._dealt)
        return self

    def start(self) -> None:
        """Asks for the first indices, which makes most samplers draw their order, and skips on."""
        if self._ahead is not None:
            return
        place = self._place
        self._followed.before_first_indices(place)
        self._ahead = list(itertools.islice(self._indices, 1))
        first = fingerprint(self._ahead)
        if place.setdefault("first", first) != first:
            # It is random, or your own code has moved it on. Skipping could lose data.
            self.is_another_order = True
            place.update(Place(first=first, taken=0, anchor=0))
        if place["anchor"]:
            skipped = deque(self._ahead, maxlen=1)
            skipped.extend(itertools.islice(self._indices, place["anchor"] - 1))
            self._ahead, place["last"] = [], fingerprint(list(skipped))

    def __iter__(self) -> "_IndexReader":
        return self

    def __next__(self) -> Any:
        self.start()
        indices = self._ahead.pop() if self._ahead else next(self._indices)
        self.fingerprints.append(fingerprint(indices))
        return indices


class _Tap:
    """Takes a sampler's place while an iterator is made. Persistent workers keep it for good."""

    def __init__(self, sampler: Any) -> None:
        self.sampler = sampler
        self.read: Callable[[Iterator[Any]], Iterator[Any]] = iter

    def __iter__(self) -> Iterator[Any]:
        return self.read(iter(self.sampler))

    def __len__(self) -> int:
        return len(self.sampler)


@contextmanager
def _replaced(owner: object, attributes: dict[str, Any]) -> Iterator[None]:
    before = {name: vars(owner)[name] for name in attributes}
    vars(owner).update(attributes)  # a DataLoader refuses an assignment to its sampler
    try:
        yield
    finally:
        vars(owner).update(before)
