"""What a Trainer's checkpoint lacks for the run to go on as if it had never stopped.

Each rank's part is one tensor of bytes, so that a rank unpacks only what it needs.
"""

import io
import zlib
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, NotRequired, TypedDict

import torch
from torch import Tensor

from shardq8.comm.group import Group
from shardq8.integrations.lightning import generators, private_loops
from shardq8.integrations.lightning.private_loops import Counters
from shardq8.integrations.lightning.private_metrics import Total
from shardq8.integrations.lightning.randomness import Randomness
from shardq8.integrations.lightning.training_data import DataPlace

KEY = "shardq8_progress"
_KEY_OF_FIRST_RELEASE = "shardq8_bookmark"

Next = Literal["schedulers", "batch_end", "batch", "epoch_end", "epoch"]
"""What the run does next: the rest of a batch, another batch, the rest of an epoch, or another."""


class Mark(TypedDict):
    """A moment from which a run can go on. No gradients are waiting at it."""

    next: Next
    validates: bool
    """Whether the rest of the batch holds a validation."""
    counters: Counters
    randomness: Randomness
    data: DataPlace
    totals: list[Total]
    was_cut_short: NotRequired[bool]
    """Whether the hooks of the epoch's end have run, although batches are left."""


class Part(TypedDict):
    mark: Mark
    metrics: dict[str, Tensor]
    batches_begun: int
    """It is above the mark's count if batches whose gradients are lost have to be repeated."""
    validations: dict[int, Randomness]
    """Those that ran among these batches, by the count of batches, with what they left."""
    loader_states: NotRequired[list[Any]]
    """The first release saved these, and no places."""


class Bookmark(TypedDict):
    counts: tuple[int, int]
    """Lightning's own, to tell whether a hook has changed them since."""
    should_stop: bool
    ranks: list[Tensor]


def pack(part: Part) -> bytes:
    file = io.BytesIO()
    torch.save(part, file)
    return zlib.compress(file.getbuffer(), 1)


def gather(own: bytes, group: Group) -> list[Tensor]:
    """A collective. Only rank 0 gets the parts."""
    return [torch.frombuffer(bytearray(each), dtype=torch.uint8) for each in group.collect(own)]


class Loaded(NamedTuple):
    """A checkpoint's bookmark, as one rank needs it."""

    saved: Bookmark
    first: Part
    """Rank 0's part."""
    own: Part
    """A rank that did not exist then gets that of another."""
    saved_names: frozenset[str]
    """Those of the weights and buffers in the checkpoint."""


def read(checkpoint: Mapping[str, Any], rank: int, weights_only: bool | None) -> Loaded | None:
    if "loops" not in checkpoint:
        return None
    if saved := checkpoint.get(KEY):
        parts = [saved["ranks"][each % len(saved["ranks"])] for each in (0, rank)]
        first, own = (_unpack(part, weights_only) for part in parts)
        return Loaded(saved, first, own, frozenset(checkpoint["state_dict"]))
    if saved := checkpoint.get(_KEY_OF_FIRST_RELEASE):
        return _upgrade(saved, checkpoint, rank)
    return None


def _unpack(part: Tensor, weights_only: bool | None) -> Part:
    file = io.BytesIO(zlib.decompress(part.numpy().tobytes()))
    return torch.load(file, "cpu", weights_only=weights_only)


def _upgrade(old: Mapping[str, Any], checkpoint: Mapping[str, Any], rank: int) -> Loaded:
    """The first release saved on a signal alone, after a whole batch or a whole epoch."""
    counters = private_loops.counters_in(checkpoint, old["loaded_in_epoch"])

    def part(own: Mapping[str, Any]) -> Part:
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
        return Part(
            mark=mark,
            metrics=own["metrics"],
            batches_begun=0,
            validations={},
            loader_states=own["loaders"],
        )

    parts = [part(own) for own in old["ranks"]]
    saved = Bookmark(
        counts=private_loops.counts_in(checkpoint),
        should_stop=old["should_stop"],
        ranks=[torch.frombuffer(bytearray(pack(each)), dtype=torch.uint8) for each in parts],
    )
    return Loaded(saved, parts[0], parts[rank % len(parts)], frozenset())
