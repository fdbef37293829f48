"""Gathers units, fetches the next one ahead during backward, and drops them again."""

from collections.abc import Collection

import torch
from torch import Tensor

from shardq8._compat import fsdp_private, torch_private
from shardq8.parallel.fsdp.itinerary import BACKWARD_GATHERS, Event, Kind
from shardq8.parallel.fsdp.rows import RowSplit
from shardq8.parallel.fsdp.units import Unit


class Gatherer:
    """Gathers a model's units. In backward it also starts to gather the one that will come next.

    It predicts that from the gathers that all ranks made together, so they all predict the same.
    """

    def __init__(self, split: RowSplit) -> None:
        self.split = split
        self._in_flight: tuple[Unit, str] | None = None
        self._latest_in_backward: Unit | None = None
        self._next_in_backward: dict[Unit, Unit] = {}
        self._held_for_backward: set[Unit] = set()
        self.forward_order: dict[Unit, None] = {}
        """The units in the order in which the latest step's forward passes first needed them."""
        self._steps_before_that_order = 0

    def wholes(self, unit: Unit, autocast: torch.dtype | None) -> list[Tensor]:
        """Returns the unit's whole weights, and gathers them unless it holds current ones."""
        form = unit.form_for(autocast)
        if unit.wholes is not None and unit.form == form and unit.is_current:
            return unit.wholes
        unit.wholes = None
        if torch_private.in_backward():
            trained = next((weight for weight in unit.weights if weight.trains), None)
            reduces = (
                trained and trained.backward.reduces and fsdp_private.will_run(trained.accumulator)
            )
            kind = Kind.GATHER_IN_BACKWARD if reduces else Kind.GATHER_WITHOUT_REDUCING
            event = Event(kind, f"backward through {unit.name}", unit.number, form)
        else:
            kind = Kind.GATHER if torch.is_grad_enabled() else Kind.GATHER_WITHOUT_GRAD
            event = Event(kind, unit.name, unit.number, form)
        self.split.announce_event(event)
        unit.wholes = self.carry(unit, event)
        unit.stream = self.split.current_stream()
        unit.mark_current()
        return unit.wholes

    def carry(self, unit: Unit, event: Event) -> list[Tensor]:
        """Issues the all-gather of an announced event, which may be another rank's."""
        in_backward = event.kind in BACKWARD_GATHERS
        with fsdp_private.bookkeeping():
            if not (in_backward and self._in_flight == (unit, event.detail)):
                self._drop_fetched_ahead()
                self._start(unit, event.detail, in_backward)
            self._in_flight = None
            wholes = unit.carrier.finish_gather()
            if unit.form != event.detail:
                unit.wholes, unit.form = None, event.detail
            if in_backward:
                self._fetch_ahead_of(unit)
            else:
                self._latest_in_backward = None
                self._note_in_forward(unit)
        return wholes

    def _note_in_forward(self, unit: Unit) -> None:
        if self._steps_before_that_order != self.split.steps:
            self.forward_order, self._steps_before_that_order = {}, self.split.steps
        self.forward_order[unit] = None

    def _start(self, unit: Unit, form: str, in_backward: bool) -> None:
        carrier = unit.carrier
        if self.split.may_be_written:
            self.split.streams.gather_after_current_work()
            self.split.may_be_written = False
        carrier.start_gather(unit.dtypes_in(form), in_backward)
        self._in_flight = unit, form

    def _fetch_ahead_of(self, unit: Unit) -> None:
        """Starts to gather the unit that followed this one in the last backward pass.

        Started later, that gather would have to wait for this unit's reduction.
        """
        if self._latest_in_backward is not None:
            self._next_in_backward[self._latest_in_backward] = unit
        self._latest_in_backward = unit
        if (following := self._next_in_backward.get(unit)) is not None:
            self._start(following, following.form, in_backward=True)

    def _drop_fetched_ahead(self) -> None:
        if self._in_flight is not None:
            (unit, _), self._in_flight = self._in_flight, None
            with fsdp_private.bookkeeping():
                unit.carrier.finish_gather()

    def after_backward(self) -> None:
        """Drops a unit that was fetched ahead in vain. Call it on every rank."""
        self._drop_fetched_ahead()
        if self._latest_in_backward is not None:
            self._next_in_backward.pop(self._latest_in_backward, None)
        self._latest_in_backward = None

    def hold_for_backward(self, units: Collection[Unit]) -> None:
        """Keeps these units gathered, and drops the others that backward has gathered."""
        for unit in self._held_for_backward.difference(units):
            if unit.call is None:
                unit.wholes = None
        self._held_for_backward = set(units)

    def is_holding(self, units: Collection[Unit]) -> bool:
        return self._held_for_backward.issuperset(units)
