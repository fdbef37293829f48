"""Ranks add the same operations at different moments, and must still issue them alike."""

from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from shardq8.parallel.scheduler import Operation, Scheduler

ROOM = {"reduce": 2, "users": 3, "gather": 1}


def _events(operations, ticks):
    """Each reduction leads to a gather, as under `step_in_backward`."""
    scheduler, events = Scheduler(), []

    def collectives(kind, number, count):
        for index in range(count):
            events.append(("issue", kind, number, index))
            yield
            events.append(("await", kind, number, index))
        if kind == "reduce":
            scheduler.follow_with(Operation("gather", 1, collectives("gather", number, 1)))

    for number, ((kind, count), tick) in enumerate(zip(operations, ticks, strict=False)):
        scheduler.add(Operation(kind, ROOM[kind], collectives(kind, number, count)))
        if tick is not None:
            scheduler.send(tick)
    scheduler.drain()
    return events


@settings(max_examples=200, derandomize=True, deadline=None)
@given(
    st.lists(st.tuples(st.sampled_from(["reduce", "users"]), st.integers(1, 3)), max_size=10),
    st.lists(st.none() | st.integers(0, 3), min_size=10, max_size=10),
)
def test_the_order_is_that_of_a_rank_that_adds_everything_first(operations, ticks):
    events = _events(operations, ticks)
    assert events == _events(operations, [None] * 10)
    assert len(events) == 2 * sum(count + (kind == "reduce") for kind, count in operations)
    under_way = Counter()
    for action, kind, *_ in events:
        under_way[kind] += 1 if action == "issue" else -1
        assert under_way[kind] <= ROOM[kind]
