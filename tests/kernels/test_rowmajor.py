"""Seeded property tests of row-major ranges, over random shapes, strides and ranges."""

import math
import random

import torch

from shardq8 import _rowmajor
from shardq8.kernels import table


def examples(count=400):
    """A view, the buffer under it, and a range. Each value is its own place in the buffer."""
    for seed in range(count):
        choose = random.Random(seed)
        shape = [choose.choice([1, 2, 3, 4, 7]) for _ in range(choose.randrange(5))]
        buffer = torch.arange(math.prod(shape))
        cuts = [slice(choose.choice([0, 0, 1]), None, choose.choice([1, 1, 2])) for _ in shape]
        view = buffer.view(shape)[tuple(cuts)].permute(choose.sample(range(len(shape)), len(shape)))
        yield view, buffer, *sorted(choose.randint(0, view.numel()) for _ in range(2))


def test_read_is_a_slice_of_the_flattened_tensor():
    for view, _, start, stop in examples():
        flat = _rowmajor.read(view, start, stop)
        assert flat.is_contiguous()
        assert torch.equal(flat, view.reshape(-1)[start:stop])


def test_write_changes_the_range_and_nothing_else():
    for view, buffer, start, stop in examples():
        values, expected = -1 - torch.arange(stop - start), buffer.clone()
        expected[view.reshape(-1)[start:stop]] = values
        _rowmajor.write(view, start, values)
        assert torch.equal(buffer, expected)


def test_views_are_few_and_never_empty():
    for view, _, start, stop in examples():
        parts = list(_rowmajor.views(view, start, stop))
        assert len(parts) <= max(1, 2 * view.dim())
        assert all(part.numel() for part in parts)
        assert sum(part.numel() for part in parts) == stop - start


def test_spans_tile_the_range():
    assert list(_rowmajor.spans(3, 12, 4)) == [(3, 7), (7, 11), (11, 12)]
    assert list(_rowmajor.spans(3, 11, 4)) == [(3, 7), (7, 11)]
    assert list(_rowmajor.spans(5, 5, 4)) == []


def test_the_kernels_division_by_multiplying_is_exact():
    choose = random.Random(0)
    for width in range(2, 63):
        for size in (2**width - 1, 2**width, 2**width + 1, choose.randrange(1, 2**width)):
            word, shift = table._divider(size)
            assert -(2**63) <= word < 2**63
            top = (2**63 - 1) // size * size
            for n in (0, size - 1, size, top - 1, top, 2**63 - 1, choose.randrange(2**63)):
                assert ((n * (word % 2**64) >> 64) + n) >> shift == n // size
