"""Deals the samples that an epoch has not yet seen to another number of ranks.

A DistributedSampler gives every n-th sample of one order to each rank. So the samples that the
ranks have seen between them are a prefix of that order, and the rest can be dealt anew.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple, TypedDict

import torch
from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler, SequentialSampler

from shardq8.integrations.lightning import generators, private_data
from shardq8.integrations.lightning.fingerprint import fingerprint
from shardq8.integrations.lightning.generators import Generators, States


class Deal(TypedDict):
    """How a loader orders the samples of one pass, and divides them."""

    samples: int
    ranks: int
    batch_size: int
    source: str
    """What gives the order: "range", "random" for a RandomSampler, or "own" for another sampler."""
    source_states: States
    """The generators of that sampler."""
    seed: int | None
    """That with which a DistributedSampler then shuffles it."""


class Order(TypedDict):
    """All that it takes to draw an epoch's order again, and to check it."""

    deal: Deal
    process_states: States
    first_batch: int
    """The fingerprint of rank 0's first indices."""


class _Parts(NamedTuple):
    source: Any
    spread: DistributedSampler[Any] | None
    batch_size: int


def _parts(loader: Any) -> _Parts | None:
    batches = loader.batch_sampler
    if batches is not None and type(batches) is not BatchSampler:
        return None
    sampler, size = (
        (loader.sampler, 1) if batches is None else (batches.sampler, batches.batch_size)
    )
    if not isinstance(sampler, DistributedSampler):
        return _Parts(sampler, None, size)
    if (wrapped := private_data.sampler_wrapped_by(sampler)) is not None:
        return _Parts(wrapped, sampler, size)
    if type(sampler).__iter__ is DistributedSampler.__iter__:
        return _Parts(SequentialSampler(sampler.dataset), sampler, size)  # type: ignore[arg-type]
    return None


def describe(loader: Any, world_size: int) -> Deal | None:
    """Returns None if the ranks do not take turns in one order, as far as we can tell."""
    parts = _parts(loader)
    if not parts or not hasattr(parts.source, "__len__") or (world_size > 1 and not parts.spread):
        return None
    source, spread, kind = parts.source, parts.spread, "own"
    if type(source) is SequentialSampler:
        kind = "range"
    elif type(source) is RandomSampler and not source.replacement:
        kind = "random" if len(source) == len(source.data_source) else kind
    return Deal(
        samples=len(source),
        ranks=spread.num_replicas if spread else 1,
        batch_size=parts.batch_size,
        source=kind,
        source_states={} if kind == "range" else Generators({"source": source}).read(),
        seed=spread.seed + spread.epoch if spread and spread.shuffle else None,
    )


def is_ordered_by_torch(loader: Any) -> bool:
    """Whether all of its samplers are torch's own, which always give a whole pass."""
    parts = _parts(loader)
    return parts is not None and type(parts.source).__module__ == BatchSampler.__module__


def rest_for(loader: Any, order: Order, seen: int) -> list[Any] | None:
    """Returns this rank's batches of indices, or None if the order cannot be drawn again."""
    parts, deal = _parts(loader), order["deal"]
    assert parts is not None
    if len(parts.source) != deal["samples"]:
        return None
    samples = _draw(order, parts.source)
    first = samples[: deal["batch_size"] * deal["ranks"] : deal["ranks"]]
    if fingerprint(first) != order["first_batch"]:
        return None
    own = _share(samples[seen:], parts.spread) if parts.spread else samples[seen:]
    if loader.batch_sampler is None:
        return own
    return list(BatchSampler(own, parts.batch_size, loader.batch_sampler.drop_last))


def _draw(order: Order, live_source: Any) -> list[Any]:
    deal = order["deal"]
    source: Any = range(deal["samples"])
    if deal["source"] == "random":  # Lightning replaces such a sampler on several ranks
        source = RandomSampler(source, generator=_generator_if(deal["source_states"]))
    elif deal["source"] == "own":
        source = live_source
    with generators.process_left_unchanged():
        Generators({"source": source}).write_with_process(
            order["process_states"] | deal["source_states"]
        )
        samples = list(source)
    if deal["seed"] is None:
        return samples
    shuffle = DistributedSampler[int](samples, 1, 0, seed=deal["seed"])  # type: ignore[arg-type]
    return [samples[index] for index in shuffle]


def _generator_if(states: States) -> torch.Generator | None:
    return torch.Generator() if "source.generator:Generator" in states else None


def _share(samples: Sequence[Any], spread: DistributedSampler[Any]) -> list[Any]:
    """Pads or cuts them to an equal share for each rank, as the sampler does a whole epoch."""
    ranks = spread.num_replicas
    each = len(samples) // ranks if spread.drop_last else -(-len(samples) // ranks)
    return list(itertools.islice(itertools.cycle(samples), spread.rank, each * ranks, ranks))
