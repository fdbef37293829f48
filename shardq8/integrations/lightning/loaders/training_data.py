"""Follows all of a Trainer's loaders together, and brings them back to where they were."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any, NotRequired, TypedDict

from shardq8._compat.lightning import fetching
from shardq8._log import log
from shardq8.comm.group import Group
from shardq8.integrations.lightning.loaders import generators, ordering
from shardq8.integrations.lightning.loaders.data_loader import FollowedIndexLoader, follow
from shardq8.integrations.lightning.loaders.followed import FollowedLoader, Place
from shardq8.integrations.lightning.loaders.generators import States
from shardq8.integrations.lightning.loaders.workers import SigtermShield


class DataPlace(TypedDict):
    places: list[Place]
    generators: list[States]
    """These are the states of the generators inside each loader."""
    index: int
    ended: list[bool]
    """Which loaders have run out in this epoch, and started over."""
    at_setup: States | None
    """The global generators when `train_dataloader` was called."""
    at_read_ahead: NotRequired[States]
    """If Lightning has read a batch ahead, this place is the one before it."""


class TrainingData:
    def __init__(self, trainer: Any, group: Group) -> None:
        self._trainer, self._group = trainer, group
        self._loaders = fetching.TrainingLoaders(trainer)
        self._validation = fetching.ValidationLoaders(trainer)
        self._followed: list[FollowedLoader] = []
        self._shield = SigtermShield()
        self._at_setup: States | None = None
        self._before_fetch: DataPlace | None = None
        self._is_paused = False
        self.problems: list[str] = []
        """Each of these phrases says what a resume could not do."""

    @contextmanager
    def following(self) -> Iterator[None]:
        with (
            closing(self._shield),
            self._loaders.on_setup(self._set_up),
            self._validation.on_setup(self._set_up_validation),
        ):
            yield
        self._validation.end_workers()

    def _set_up_validation(self, setup_data: Callable[[], None]) -> None:
        setup_data()
        for loader in self._validation.loaders:
            self._shield.cover(loader)

    def _follow(self, loaders: list[Any]) -> list[FollowedLoader]:
        for loader in loaders:
            self._shield.cover(loader)
        known = {id(each.loader): each for each in self._followed}
        self._followed = [
            known.pop(id(loader))
            if id(loader) in known
            else follow(loader, self._trainer.world_size)
            for loader in loaders
        ]
        self._set_paused(True)
        return self._followed

    def _set_paused(self, is_paused: bool) -> None:
        for followed in self._followed:
            followed.is_paused = is_paused
            followed.batches_in_epoch = self._trainer.num_training_batches

    def _set_up(self, setup_data: Callable[[], None]) -> None:
        if self._is_paused:
            with generators.process_left_unchanged():
                if self._at_setup:  # `train_dataloader` may draw a subset
                    generators.set_in_process(self._at_setup)
                self._loaders.set_up(setup_data, self._follow, self._note_fetch)
            return
        at_setup = generators.of_process()
        if self._loaders.set_up(setup_data, self._follow, self._note_fetch):
            self._at_setup = at_setup
            self.start_as_lightning_would()

    def pause(self, saved: DataPlace | None) -> None:
        """Leaves the loaders untouched until they are put in their places."""
        self._is_paused, self._at_setup = True, saved and saved["at_setup"]
        self._set_paused(True)

    def _unpause(self) -> None:
        self._is_paused = False
        self._set_paused(False)

    def start_as_lightning_would(self) -> None:
        self._unpause()
        if self._followed:
            self._loaders.load_saved_states()
            self._loaders.start_pass()

    def _note_fetch(self) -> None:
        if self._loaders.may_read_ahead:
            self._before_fetch = self._place_now()
            self._before_fetch["at_read_ahead"] = generators.of_process()

    def _place_now(self) -> DataPlace:
        return DataPlace(
            places=[each.copy_of_place() for each in self._followed],
            generators=[each.generators.read() for each in self._followed],
            index=self._loaders.index,
            ended=self._loaders.ended,
            at_setup=self._at_setup,
        )

    def place(self) -> DataPlace:
        if self._before_fetch and self._loaders.has_read_ahead:
            return self._before_fetch
        return self._place_now()

    def anchored_now(self, saved: DataPlace) -> DataPlace:
        pairs = zip(self._followed, saved["places"], strict=False)
        return saved | {"places": [followed.anchored_now(place) for followed, place in pairs]}

    def fits(self, saved: DataPlace) -> bool:
        if len(saved["places"]) != len(self._followed):
            counts = f"{len(self._followed)} training loaders, where it had {len(saved['places'])}"
            self.problems.append(f"the run has {counts}")
        return len(saved["places"]) == len(self._followed)

    def is_dealt_anew(self, saved: DataPlace) -> bool:
        """Whether a loader now makes batches of another size."""
        for followed, place in zip(self._followed, saved["places"], strict=False):
            if isinstance(followed, FollowedIndexLoader) and (old := place.get("deal")):
                new = followed.deal()
                if new and (new["ranks"], new["batch_size"]) != (old["ranks"], old["batch_size"]):
                    return True
        return False

    def finish_epoch(self, saved: DataPlace) -> None:
        """Leaves the loaders as the saved epoch did. Lightning then starts the next."""
        self._unpause()
        if len(saved["places"]) == len(self._followed):
            for followed, place in zip(self._followed, saved["places"], strict=True):
                followed.finish(place)
            self._set_generators(saved)

    def resume(self, saved: DataPlace, index: int) -> bool:
        """Puts the loaders in their places, on every rank. Returns False if the epoch restarts."""
        self._unpause()
        if not self.fits(saved):
            starts_over = self._start_over_if(True)
            self._loaders.start_pass(0 if starts_over else index)
            return not starts_over
        has_started_over = False
        for followed, place in zip(self._followed, saved["places"], strict=True):
            if place["kind"] == "iterable" and place["taken"] and self._trainer.is_global_zero:
                log.info(
                    "shardq8 is loading the %d batches that the %s gave before, to pass over them. "
                    "A loader with state_dict and load_state_dict would not need that.",
                    place["taken"],
                    followed.name,
                )
            if problem := followed.resume(place):
                self._complain(followed, problem)
                has_started_over |= followed.has_started_over(place)
        self._set_generators(saved)
        if self._start_over_if(has_started_over):
            self._loaders.start_pass()
            return False
        if "at_read_ahead" in saved:
            generators.set_in_process(saved["at_read_ahead"])
        self._loaders.start_pass(index, saved["ended"])
        return True

    def _start_over_if(self, has_started_over: bool) -> bool:
        """Starts the epoch over on every rank, if a loader has done so on any. It is a collective.

        Otherwise Lightning, which ends an epoch by its count, would cut that loader short.
        """
        ends_by_count = self._trainer.num_training_batches != float("inf")
        if not any(self._group.everyones(has_started_over and ends_by_count)):
            return False
        for followed in self._followed:
            followed.start_over()
        self.problems.append("the epoch starts over")
        return True

    def _set_generators(self, saved: DataPlace) -> None:
        for followed, states in zip(self._followed, saved["generators"], strict=True):
            followed.find_generators()
            followed.generators.write(states)

    def _complain(self, followed: FollowedLoader, problem: str) -> None:
        number = f" (loader {self._followed.index(followed)})" if len(self._followed) > 1 else ""
        self.problems.append(f"the {followed.name}{number} {problem}")

    def load_rank_zeros_states(self, states: list[Any]) -> None:
        """Gives rank 0's states to another number of ranks. Some loaders divide them anew."""
        self._unpause()
        stateful = [each for each in self._followed if each.kind == "stateful"]
        for followed, state in zip(stateful, states, strict=False):
            followed.resume(followed.new_place() | Place(state=state))
        for followed in stateful:
            given = "gets rank 0's state on every rank" if states else "starts without its state"
            self._complain(followed, given)

    def resume_stateful(self, saved: DataPlace) -> None:
        self._unpause()
        for followed, place in zip(self._followed, saved["places"], strict=False):
            if followed.kind == "stateful" and (problem := followed.resume(place)):
                self._complain(followed, problem)

    def deal_anew(self, saved: DataPlace, done: int) -> int:
        """Deals out the rest of rank 0's epoch, on every rank, and returns the next index."""
        indices = []
        places = saved["places"] if self.fits(saved) else []
        has_started_over = not places
        for followed, place in zip(self._followed, places, strict=False):
            if followed.kind == "stateful" or not place["taken"]:
                continue
            left = _deal_rest(followed, place)
            if left is None:
                self._complain(followed, "cannot share out the rest of the epoch, and starts over")
                has_started_over = True
            else:
                indices.append((len(followed), len(followed) - left))
        total = self._trainer.num_training_batches
        pick = min if self._loaders.ends_with_the_shortest else max
        if self._start_over_if(has_started_over):
            done = 0
        elif indices and total <= (leading := pick(indices))[0]:
            # An int in `limit_train_batches` counts batches, whatever they hold.
            is_counted = total < leading[0] and isinstance(self._trainer.limit_train_batches, int)
            done = max(done, leading[1]) if is_counted else leading[1]
        self._loaders.start_pass(min(done, total))
        return min(done, total)

    def places_after(self, batches: int, states: list[Any]) -> DataPlace:
        """Makes places for an older checkpoint, which has only a count and the loaders' states."""
        places, unused = [], iter(states)
        for followed in self._followed:
            place, taken = followed.new_place(), batches
            if followed.kind == "stateful":
                place.update(Place(state=next(unused)))
            elif isinstance(followed, FollowedIndexLoader) and batches:
                taken = (taken - 1) % len(followed) + 1 if self._loaders.cycles else taken
                place.update(Place(taken=taken, anchor=taken))
            if batches and followed.kind != "stateful" and not _has_fixed_order(followed):
                self._complain(followed, "has an order that this older checkpoint does not hold")
            places.append(place)
        return DataPlace(
            places=places, generators=[{}] * len(places), index=batches, ended=[], at_setup=None
        )


def _has_fixed_order(followed: FollowedLoader) -> bool:
    deal = followed.deal() if isinstance(followed, FollowedIndexLoader) else None
    return deal is not None and deal["source"] == "range"


def _deal_rest(followed: FollowedLoader, place: Place) -> int | None:
    deal = place.get("deal")
    if not (deal and isinstance(followed, FollowedIndexLoader) and followed.deal()):
        return None
    whole = ordering.Order(deal=deal, process_states=place["at_first"], first_batch=place["first"])
    order, seen = place.get("rest_of", (whole, 0))
    return followed.resume_with_rest(
        order, seen + place["taken"] * deal["batch_size"] * deal["ranks"]
    )
