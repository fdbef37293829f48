"""Follows a training loader through its passes, and brings it back to a place in one.

A loader gets back to a place by repeating what led there. Each place has an anchor, the latest
point of the pass that the loader can jump to. The batches after it are loaded and thrown away.
"""

import contextlib
import copy
import itertools
from collections.abc import Iterator
from typing import Any, TypedDict

from torch.utils.data import DataLoader

from shardq8._compat.lightning.overrides import LeftOutOfCopies
from shardq8._text import printable
from shardq8.integrations.lightning.loaders import ordering
from shardq8.integrations.lightning.loaders.generators import Generators, States
from shardq8.integrations.lightning.loaders.ordering import fingerprint

ANOTHER_ORDER = "does not give the same batches again"

_BATCHES_BETWEEN_STATES = 32
_SAMPLERS = ("sampler", "batch_sampler")
_SEARCHED = (*_SAMPLERS, "generator", "dataset", "collate_fn")


class Place(TypedDict, total=False):
    """Where a loader is in one pass. Values are replaced and never changed, so a copy lasts."""

    kind: str
    workers: int
    batches_in_epoch: float
    taken: int
    """The number of batches that the pass has given."""
    has_ended: bool
    anchor: int
    at_iter: States
    """The generators when the pass began."""
    at_first: States
    """The generators when the first batch, or its indices, were asked for."""
    at_last: States
    first: int
    """The fingerprint of the first batch, or of its indices."""
    last: int

    state: Any
    """A stateful loader's state at the anchor."""
    previous: "Place"
    """The end of the pass before, until a stateful loader has an anchor in this one."""

    reports: list[States]
    """The workers' generators at the anchor."""
    latest_reports: list[States]
    at_birth: States
    """The generators when persistent workers were started, if that was in an earlier pass."""
    deal: ordering.Deal | None
    rest_of: tuple[ordering.Order, int]
    """For a pass that other ranks began: its order, and how many samples they saw."""


class FollowedLoader:
    """Stands in for a loader where Lightning iterates. Its anchor is the start of the pass."""

    kind = "iterable"

    def __init__(self, loader: Any) -> None:
        self.loader = loader
        self.workers: int = loader.num_workers if isinstance(loader, DataLoader) else 0
        self.batches_in_epoch: float = 0
        self.place = self.new_place()
        self.generators = Generators({})
        self.is_paused = False
        """While a resume is due, the loader is left untouched and seems empty."""
        self._prepared: Iterator[Any] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return copy.copy, (self.loader,)  # a worker may be sent a copy of the Trainer

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        if self.is_paused:
            return iter(())
        prepared, self._prepared = self._prepared, None
        return self._begin(self._next_place()) if prepared is None else prepared

    @property
    def name(self) -> str:
        dataset = getattr(self.loader, "dataset", None)
        inside = "" if dataset is None else f" of {type(dataset).__name__}"
        return printable(type(self.loader).__name__ + inside)

    def new_place(self) -> Place:
        place = Place(kind=self.kind, workers=self.workers, taken=0, anchor=0)
        return place | Place(batches_in_epoch=self.batches_in_epoch)

    def copy_of_place(self) -> Place:
        return self.place.copy()

    def anchored_now(self, place: Place) -> Place:
        """Returns `place`, with a later anchor if the loader is still there and can give one."""
        return place

    def resume(self, saved: Place) -> str | None:
        """Makes the next `iter` go on from `saved`. Returns what went wrong, if anything did."""
        if saved["kind"] != self.kind:
            return "is not the kind of loader that was saved"
        self._prepared, problem = self._repeat(saved)
        return problem

    def has_started_over(self, saved: Place) -> bool:
        """Whether a failed resume restarted the pass, and the user's code cannot have moved it."""
        was_as_long = saved.get("batches_in_epoch", self.batches_in_epoch) == self.batches_in_epoch
        return saved["kind"] != self.kind or not was_as_long

    def start_over(self) -> None:
        """Makes the next `iter` give a whole pass."""
        self._prepared = None

    def finish(self, saved: Place) -> None:
        """Brings the loader to the end of the saved pass, if its next pass depends on that."""

    def find_generators(self) -> None:
        roots = {"loader": self.loader}
        if isinstance(self.loader, DataLoader):
            roots = {name: getattr(self.loader, name) for name in _SEARCHED}
        self.generators = Generators(roots)

    def _next_place(self) -> Place:
        return self.new_place()

    def _note(self, place: Any, moment: str) -> None:
        """Keeps the generators' states at this moment, or sets them if it is being repeated."""
        if moment in place:
            self.generators.write_with_process(place[moment])
        else:
            place[moment] = self.generators.read_with_process()

    def _begin(self, place: Place) -> Iterator[Any]:
        self.place = place
        self.find_generators()
        self._note(place, "at_iter")
        return _Pass(self, place, self._iterate(place))

    def _iterate(self, place: Place) -> Iterator[Any]:
        return iter(self.loader)

    def take(self, batches: Iterator[Any], place: Place) -> Any:
        """Returns the next batch of a pass, before it is counted."""
        if place["taken"] == 0:
            self._note(place, "at_first")
        if not self.workers:  # then a batch may draw from the generators that the model uses
            place["at_last"] = self.generators.read_with_process()
        batch = next(batches)
        place["last"] = fingerprint(batch)
        if place["taken"] == 0:
            place["first"] = place["last"]
        return batch

    def _at_anchor(self, saved: Place) -> Place:
        anchor = saved["anchor"]
        return saved | self.new_place() | Place(taken=anchor, anchor=anchor, has_ended=False)

    def _repeat(self, saved: Place) -> tuple[Iterator[Any] | None, str | None]:
        place = self._at_anchor(saved)
        batches = self._begin(place)
        try:
            while place["taken"] < saved["taken"]:
                if place["taken"] + 1 == saved["taken"] and "at_last" in saved:
                    self.generators.write_with_process(saved["at_last"])
                batch = next(batches)
                if place.get("first") != saved.get("first"):
                    # It is random, or your own code has moved it on. Skipping could lose data.
                    return itertools.chain([batch], batches), ANOTHER_ORDER
        except StopIteration:
            return None, "ends sooner than it did"
        if saved.get("has_ended"):
            next(batches, None)
        return batches, None if place.get("last") == saved.get("last") else ANOTHER_ORDER


class _Pass(LeftOutOfCopies):
    def __init__(self, followed: FollowedLoader, place: Place, batches: Iterator[Any]) -> None:
        self._followed, self._place, self._batches = followed, place, batches

    def __iter__(self) -> "_Pass":
        return self

    def __next__(self) -> Any:
        try:
            batch = self._followed.take(self._batches, self._place)
        except StopIteration:
            self._place["has_ended"] = True
            raise
        self._place["taken"] += 1
        return batch


class FollowedStatefulLoader(FollowedLoader):
    """Anchors a loader by its `state_dict` every few batches, since a checkpoint may go back."""

    kind = "stateful"

    def find_generators(self) -> None:
        """Finds only the seed that Lightning gave the sampler. The state holds all the rest."""
        if isinstance(self.loader, DataLoader):
            samplers = {name: getattr(self.loader, name) for name in _SAMPLERS}
            self.generators = Generators(samplers, only=":seed")

    def has_started_over(self, saved: Place) -> bool:
        return saved["kind"] != self.kind

    def start_over(self) -> None:
        """Does nothing, since a stateful loader goes on from its state."""

    def anchored_now(self, place: Place) -> Place:
        is_this_pass = place.get("at_iter") is self.place.get("at_iter")
        if is_this_pass and 0 < place["taken"] == self.place["taken"]:
            place = place.copy()
            self._anchor(place)
        return place

    def finish(self, saved: Place) -> None:
        if (saved["kind"], saved["workers"]) == (self.kind, self.workers):
            self._repeat(saved)

    def take(self, batches: Iterator[Any], place: Place) -> Any:
        taken = place["taken"]
        if taken == 0:
            self._note(place, "at_first")
        # Loaders differ in what a state from the very end of a pass means, so we take one before.
        is_due = taken + 1 == self.batches_in_epoch or taken % _BATCHES_BETWEEN_STATES == 1
        if is_due and taken > place["anchor"] and not place.get("has_ended"):
            self._try_to_anchor(place)
        return next(batches)

    def _anchor(self, place: Place) -> None:
        place["anchor"], place["state"] = place["taken"], copy.deepcopy(self.loader.state_dict())
        place.pop("previous", None)

    def _try_to_anchor(self, place: Place) -> None:
        """Ignores errors, since a loader that cannot give its state unasked must still train."""
        with contextlib.suppress(Exception):
            self._anchor(place)

    def _next_place(self) -> Place:
        place, old = self.new_place(), self.place
        if old["taken"] or "state" in old:
            place["previous"] = old.copy()
            if "state" not in old:
                self._try_to_anchor(place["previous"])
        elif "previous" in old:
            place["previous"] = old["previous"]
        return place

    def _repeat(self, saved: Place) -> tuple[Iterator[Any] | None, str | None]:
        if "state" in saved:
            self.loader.load_state_dict(copy.deepcopy(saved["state"]))
        elif "previous" in saved:
            self._repeat(saved["previous"])
        return super()._repeat(saved)
