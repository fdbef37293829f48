"""Recognises an epoch's order of samples, and deals the rest of it to another number of ranks.

A DistributedSampler gives every n-th sample of one order to each rank. So the samples that the
ranks have seen between them are a prefix of that order, and the rest can be dealt anew.
"""

import itertools
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypedDict

import numpy as np
import torch
from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler, SequentialSampler

from shardq8._compat.lightning import fetching
from shardq8.integrations.lightning.loaders import generators
from shardq8.integrations.lightning.loaders.generators import Generators, States

_MOST_LEAVES, _MOST_ELEMENTS = 16, 64


class Deal(TypedDict):
    """How a loader orders the samples of one pass, and divides them."""

    samples: int
    ranks: int
    batch_size: int
    source: str
    """The order is a "range", "random" from a RandomSampler, or "own" from another sampler."""
    source_states: States
    """The generators of that sampler."""
    seed: int | None
    """A DistributedSampler then shuffles the order with this seed."""


class Order(TypedDict):
    """All that it takes to draw an epoch's order again, and to check it."""

    deal: Deal
    process_states: States
    first_batch: int
    """The fingerprint of rank 0's first indices."""


class _Samplers(NamedTuple):
    source: Any
    dealer: DistributedSampler[Any] | None
    batch_size: int


def _samplers(loader: Any) -> _Samplers | None:
    batches = loader.batch_sampler
    if batches is not None and type(batches) is not BatchSampler:
        return None
    sampler, size = (
        (loader.sampler, 1) if batches is None else (batches.sampler, batches.batch_size)
    )
    if not isinstance(sampler, DistributedSampler):
        return _Samplers(sampler, None, size)
    if (wrapped := fetching.sampler_wrapped_by(sampler)) is not None:
        return _Samplers(wrapped, sampler, size)
    if type(sampler).__iter__ is DistributedSampler.__iter__:
        return _Samplers(SequentialSampler(sampler.dataset), sampler, size)  # type: ignore[arg-type]
    return None


def describe(loader: Any, world_size: int) -> Deal | None:
    """Describes how the ranks take turns in one order of samples, or gives None if they do not."""
    samplers = _samplers(loader)
    if (
        not samplers
        or not hasattr(samplers.source, "__len__")
        or (world_size > 1 and not samplers.dealer)
    ):
        return None
    source, dealer, kind = samplers.source, samplers.dealer, "own"
    if type(source) is SequentialSampler:
        kind = "range"
    elif type(source) is RandomSampler and not source.replacement:
        kind = "random" if len(source) == len(source.data_source) else kind
    return Deal(
        samples=len(source),
        ranks=dealer.num_replicas if dealer else 1,
        batch_size=samplers.batch_size,
        source=kind,
        source_states={} if kind == "range" else Generators({"source": source}).read(),
        seed=dealer.seed + dealer.epoch if dealer and dealer.shuffle else None,
    )


def is_ordered_by_torch(loader: Any) -> bool:
    """Whether all of a loader's samplers are torch's own, which always give a whole pass."""
    samplers = _samplers(loader)
    return samplers is not None and type(samplers.source).__module__ == BatchSampler.__module__


def rest_for(loader: Any, order: Order, seen: int) -> list[Any] | None:
    """Returns this rank's batches of indices, or None if the order cannot be drawn again."""
    samplers, deal = _samplers(loader), order["deal"]
    assert samplers is not None
    if len(samplers.source) != deal["samples"]:
        return None
    samples = _draw(order, samplers.source)
    first = samples[: deal["batch_size"] * deal["ranks"] : deal["ranks"]]
    if fingerprint(first) != order["first_batch"]:
        return None
    own = _own_samples(samples[seen:], samplers.dealer) if samplers.dealer else samples[seen:]
    if loader.batch_sampler is None:
        return own
    return list(BatchSampler(own, samplers.batch_size, loader.batch_sampler.drop_last))


def _draw(order: Order, live_source: Any) -> list[Any]:
    deal = order["deal"]
    source: Any = range(deal["samples"])
    if deal["source"] == "random":  # Lightning replaces such a sampler on several ranks
        has_own = "source.generator:Generator" in deal["source_states"]
        source = RandomSampler(source, generator=torch.Generator() if has_own else None)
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


def _own_samples(samples: Sequence[Any], dealer: DistributedSampler[Any]) -> list[Any]:
    """Gives each rank equally many samples, by padding or cutting as a DistributedSampler does."""
    ranks = dealer.num_replicas
    each = len(samples) // ranks if dealer.drop_last else -(-len(samples) // ranks)
    return list(itertools.islice(itertools.cycle(samples), dealer.rank, each * ranks, ranks))


def fingerprint(batch: Any) -> int:
    """Returns a checksum of a few values, to recognise a batch by. It skips those on a GPU."""
    return zlib.crc32(b",".join(itertools.islice(_leaves(batch), _MOST_LEAVES)))


def _leaves(node: Any) -> Iterator[bytes]:
    if isinstance(node, int | float | str | np.generic):
        yield str(node)[:256].encode(errors="replace")
    elif isinstance(node, list | tuple | Mapping):
        children = node.values() if isinstance(node, Mapping) else node
        for child in itertools.islice(children, _MOST_LEAVES):
            yield from _leaves(child)
    elif isinstance(node, np.ndarray) and not node.dtype.hasobject:
        yield node.flat[:: node.size // _MOST_ELEMENTS + 1].tobytes()
    elif type(node) is torch.Tensor and _is_dense_on_the_host(node):
        while node.dim() > 1 and not node.is_contiguous():  # or all of it would be copied
            node = node[0]
        sample = node.detach().reshape(-1)[:: node.numel() // _MOST_ELEMENTS + 1]
        yield repr(sample.tolist()).encode()


def _is_dense_on_the_host(tensor: torch.Tensor) -> bool:
    is_special = tensor.is_nested or tensor.is_quantized
    return tensor.is_cpu and tensor.layout == torch.strided and not is_special
