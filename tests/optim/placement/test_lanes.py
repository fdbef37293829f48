import itertools

import numpy
from hypothesis import given, settings
from hypothesis import strategies as st

from shardq8.optim.placement.lanes import Lanes, fill_buckets

sizes = st.lists(st.integers(0, 3000), min_size=1, max_size=6)
seeded = settings(derandomize=True, deadline=None, max_examples=200)


@seeded
@given(sizes, st.sampled_from([64, 256]), st.integers(1, 9))
def test_ranks_own_whole_blocks_and_every_element_once(sizes, block, ranks):
    lanes = Lanes(sizes, block, ranks)
    for member, size in enumerate(sizes):
        runs = [lanes.shard(member, rank) for rank in range(ranks)]
        assert [i for run in runs for i in range(*run)] == list(range(size))
        assert all(edge % block == 0 or edge == size for run in runs for edge in run)


@seeded
@given(sizes, st.integers(1, 9), st.integers(200, 20000))
def test_transfers_carry_each_element_once_in_its_owners_row(sizes, ranks, capacity):
    lanes = Lanes(sizes, 64, ranks)
    carried = [numpy.zeros(size, int) for size in sizes]
    for transfer in lanes.transfers(capacity):
        assert transfer.columns * ranks < capacity + ranks
        buffer = numpy.zeros((ranks, transfer.columns), int)
        for patch in transfer.patches:
            assert patch.column + patch.length <= transfer.columns
            for row in range(patch.rows):
                start = patch.start + row * lanes.width
                first, last = lanes.shard(patch.member, patch.rank + row)
                assert first <= start <= last - patch.length
                carried[patch.member][start : start + patch.length] += 1
                buffer[patch.rank + row, patch.column : patch.column + patch.length] += 1
        assert buffer.max() <= 1
    assert all((counts == 1).all() for counts in carried)


def test_copies_do_not_grow_with_the_number_of_ranks():
    (transfer,) = Lanes([4096 * 1024, 4096 * 500], 256, 512).transfers(10**8)
    assert len(transfer.patches) <= 6


@seeded
@given(sizes, st.integers(1, 5000))
def test_only_a_lone_parameter_overfills_a_bucket(sizes, capacity):
    buckets = list(fill_buckets(sizes, capacity))
    assert list(itertools.chain(*buckets)) == list(range(len(sizes)))
    for members in buckets:
        held = [sizes[index] for index in members if sizes[index]]
        assert sum(held) <= capacity or len(held) == 1
