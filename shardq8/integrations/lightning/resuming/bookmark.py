"""A bookmark holds what a Trainer's checkpoint lacks for the job to go on exactly where it was.

Each rank's record is one tensor of bytes, so that a rank unpacks only what it needs.
"""

import io
import zlib
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, NotRequired, TypedDict

import torch
from torch import Tensor

from shardq8._compat.lightning import fetching, loops
from shardq8._compat.lightning.logged_metrics import Total
from shardq8._compat.lightning.loops import Counters
from shardq8.comm.group import Group
from shardq8.integrations.lightning.loaders import generators
from shardq8.integrations.lightning.loaders.training_data import DataPlace

KEY = "shardq8_progress"
_KEY_OF_FIRST_RELEASE = "shardq8_bookmark"

Next = Literal["schedulers", "batch_end", "batch", "epoch_end", "epoch"]
"""Names what the job does next: the rest of a batch, a batch, the rest of an epoch, or an epoch."""


class Randomness(TypedDict):
    """Holds the global generators, and what decides how much validation draws from them."""

    generators: generators.States
    has_validation_workers: bool
    """A DataLoader draws a seed for each pass, but for persistent workers only for the first."""
    validation_loaded_in_epoch: float | None


def read_randomness(trainer: Any) -> Randomness:
    validation = fetching.ValidationLoaders(trainer)
    return Randomness(
        generators=generators.of_process(trainer.strategy.root_device),
        has_validation_workers=any(map(fetching.has_live_workers, validation.loaders)),
        validation_loaded_in_epoch=validation.loaded_in_epoch,
    )


def write_randomness(trainer: Any, saved: Randomness) -> None:
    validation = fetching.ValidationLoaders(trainer)
    if saved["has_validation_workers"]:
        validation.set_up()
        for loader in validation.loaders:
            is_persistent = getattr(loader, "persistent_workers", False)
            if is_persistent and not fetching.has_live_workers(loader):
                iter(loader)
    if saved["validation_loaded_in_epoch"] is not None:
        validation.loaded_in_epoch = saved["validation_loaded_in_epoch"]
    generators.set_in_process(saved["generators"], trainer.strategy.root_device)


class Mark(TypedDict):
    """A moment from which a job can go on. No gradients are waiting at it."""

    next: Next
    validates: bool
    """Whether the rest of the batch holds a validation."""
    counters: Counters
    randomness: Randomness
    data: DataPlace
    totals: list[Total]
    was_cut_short: NotRequired[bool]
    """Whether the hooks of the epoch's end have run, although batches are left."""


class RankRecord(TypedDict):
    mark: Mark
    metrics: dict[str, Tensor]
    batches_begun: int
    """It is above the mark's count if batches whose gradients are lost have to be repeated."""
    validations: dict[int, Randomness]
    """For each validation among those batches, by the count of batches: the generators after it."""
    loader_states: NotRequired[list[Any]]
    """The first release saved these, and no places."""


class Bookmark(TypedDict):
    counts: tuple[int, int]
    """These are Lightning's counts of epochs and batches, to tell if a hook has changed them."""
    should_stop: bool
    ranks: list[Tensor]


def pack(record: RankRecord) -> bytes:
    file = io.BytesIO()
    torch.save(record, file)
    return zlib.compress(file.getbuffer(), 1)


def gather(own: bytes, group: Group) -> list[Tensor]:
    """Sends every rank's packed record to rank 0."""
    return [torch.frombuffer(bytearray(each), dtype=torch.uint8) for each in group.collect(own)]


class LoadedBookmark(NamedTuple):
    """A checkpoint's bookmark, as one rank needs it."""

    saved: Bookmark
    first: RankRecord
    """This is rank 0's record."""
    own: RankRecord
    """A rank that did not exist at the save gets another rank's record."""
    saved_names: frozenset[str]
    """These are the names of the weights and buffers in the checkpoint."""


def read(
    checkpoint: Mapping[str, Any], rank: int, weights_only: bool | None
) -> LoadedBookmark | None:
    if "loops" not in checkpoint:
        return None
    if saved := checkpoint.get(KEY):
        records = [saved["ranks"][each % len(saved["ranks"])] for each in (0, rank)]
        first, own = (_unpack(record, weights_only) for record in records)
        return LoadedBookmark(saved, first, own, frozenset(checkpoint["state_dict"]))
    if saved := checkpoint.get(_KEY_OF_FIRST_RELEASE):
        return _upgrade(saved, checkpoint, rank)
    return None


def _unpack(record: Tensor, weights_only: bool | None) -> RankRecord:
    file = io.BytesIO(zlib.decompress(record.numpy().tobytes()))
    return torch.load(file, "cpu", weights_only=weights_only)


def _upgrade(old: Mapping[str, Any], checkpoint: Mapping[str, Any], rank: int) -> LoadedBookmark:
    """Reads the first release's bookmark, which always follows a whole batch or a whole epoch."""
    counters = loops.counters_in(checkpoint, old["loaded_in_epoch"])

    def record(own: Mapping[str, Any]) -> RankRecord:
        states = {
            name: generators.as_bytes(state) if torch.is_tensor(state) else state
            for name, state in own["random"].items()
        }
        mark = Mark(
            next="batch" if old["mid_epoch"] else "epoch",
            validates=False,
            counters=counters,
            randomness=Randomness(
                generators=states, has_validation_workers=False, validation_loaded_in_epoch=None
            ),
            data=DataPlace(places=[], generators=[], index=0, ended=[], at_setup=None),
            totals=[],
        )
        return RankRecord(
            mark=mark,
            metrics=own["metrics"],
            batches_begun=0,
            validations={},
            loader_states=own["loaders"],
        )

    records = [record(own) for own in old["ranks"]]
    saved = Bookmark(
        counts=loops.counts_in(checkpoint),
        should_stop=old["should_stop"],
        ranks=[torch.frombuffer(bytearray(pack(each)), dtype=torch.uint8) for each in records],
    )
    return LoadedBookmark(saved, records[0], records[rank % len(records)], frozenset())
