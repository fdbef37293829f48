"""Meetings on the host: all ranks pass, a slow one is awaited, and a lone one is told why."""

import gc
import logging
import os
import random
import threading
import time
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from shardq8.comm import hybrid, lookout, meeting
from shardq8.comm.group import Group
from shardq8.errors import LoneCallError
from tests import pretend_gpu, programs, ranks


def _sum(group):
    total = torch.ones(1, device=ranks.device())
    group.all_reduce(total)
    assert total.item() == group.size


def _many_meetings():
    group, pauses = Group(home=ranks.device()), random.Random(dist.get_rank())
    store, keys = dist.group.WORLD.get_group_store(), []
    for number in range(60):
        time.sleep(pauses.choice([0, 0, 0.003]))
        notes = group.meet(f"call {number}", f"{number}\n{group.rank % 2}é")
        assert notes == [f"{number}\n{rank % 2}é" for rank in range(group.size)]
        if number % 20 == 19:
            _sum(group)
            keys.append(store.num_keys())
            _sum(group)
    assert len(set(keys)) == 1


def _slow_rank():
    group = Group(home=ranks.device())
    _sum(group)
    if group.device.type == "cpu":  # which gloo counts, so that rank 1 seems to be ahead
        if group.rank == 1:
            for peer in group.peers:
                dist.send(torch.ones(1), peer)
        else:
            dist.recv(torch.ones(1), 1)
    time.sleep(1.6 if group.rank == 1 else 0)
    with (
        mock.patch.object(meeting, "SAY_AFTER_SECONDS", 0.7),
        mock.patch.object(logging.getLogger("shardq8"), "warning") as warning,
    ):
        group.meet("save")
    said = [call.args[0] for call in warning.call_args_list]
    (line,) = [line for each in group.everyones(said) for line in each]
    assert "in save for rank 1, and goes on waiting" in line


def _others_go_on():
    group = Group(home=ranks.device())
    for lone in ([0], [1, 2]):
        if group.rank in lone:
            with pytest.raises(LoneCallError, match="save must be called on every rank") as caught:
                group.meet("save", way_out="Try this.")
            assert "has gone on" in caught.value.others
            assert str(caught.value).endswith("Try this.")
        _sum(group)
        assert group.meet("save", str(group.rank)) == ["0", "1", "2"]


def _different_calls():
    group = Group(home=ranks.device())
    with pytest.raises(LoneCallError, match="called (save|load) instead|has gone on"):
        group.meet("load" if group.rank else "save")
    _sum(group)
    group.meet("save")


def _scenarios():
    for scenario in (_many_meetings, _slow_rank, _others_go_on, _different_calls):
        scenario()


def test_ranks_meet_or_learn_why_not(on_devices):
    on_devices(_scenarios, 3)


def _at_random(rounds):
    """A meeting succeeds on all ranks or on none, whatever the ones before it have left."""
    with (
        mock.patch.object(lookout, "_LEAST_PAUSE_SECONDS", 0.002),
        mock.patch.object(meeting, "_MOMENT_SECONDS", 0.002),
    ):
        group, plan = Group(home=ranks.device()), random.Random(0)
        for number in range(rounds):
            choices = ["save"] * plan.choice([1, 20]) + ["load", None]
            calls = plan.choices(choices, k=group.size)
            time.sleep([plan.choice([0, 0, 0.001, 0.02]) for _ in calls][group.rank])
            if (call := calls[group.rank]) and len(set(calls)) == 1:
                assert group.meet(call, str(number)) == [str(number)] * group.size
            elif call:
                with pytest.raises(LoneCallError):
                    group.meet(call)
            _sum(group)


def test_random_mistakes_never_spoil_a_later_meeting(on_devices):
    on_devices(_at_random, 3, 30)


def _on_subgroups():
    world, shards, replicas = hybrid.split(Group(home=ranks.device()), 2)
    _sum(shards)
    _sum(replicas)
    if world.rank != 3:  # which shares no subgroup with rank 0, the first to arrive
        time.sleep(0.1 * world.rank)
        with pytest.raises(LoneCallError, match="has gone on"):
            world.meet("save")
    _sum(shards)
    _sum(replicas)
    world.meet("save")


def test_a_rank_that_goes_on_in_a_subgroup_is_seen(on_devices):
    on_devices(_on_subgroups, 4)


def _one_runs_ahead():
    """Under NCCL a rank does not wait for its collectives, so it may reach the next save."""
    group = Group()
    counter = meeting.venue_of(dist.group.WORLD).lookout.progress
    for first in (0, 1):
        counts = {"0/nccl": 2 * first + group.rank}
        with mock.patch.object(counter, "on_devices", return_value=counts):
            time.sleep(0 if group.rank == first else 0.2)
            if group.rank == 0:
                with pytest.raises(LoneCallError, match="rank 1 has gone on"):
                    group.meet("save", "alone")
                counts["0/nccl"] += 1
            assert group.meet("save", "together") == ["together"] * 2


def test_a_lone_call_is_not_matched_with_a_later_one():
    ranks.run(_one_runs_ahead, 2)


def _without_collectives():
    group = Group(home=ranks.device())
    with pretend_gpu.watch() as seen:
        group.meet("save")
    assert not seen.collectives
    assert not seen.waits


@pytest.mark.nccl
def test_a_meeting_leaves_the_device_alone():
    ranks.run(_without_collectives, 2, transport="nccl")


def _hollow():
    return Group().meet("save", "note")


def test_ranks_that_do_not_exist_are_not_awaited():
    assert ranks.run_hollow(_hollow, 8) == ["note"] * 8


def _over_tcp(port):
    rank = dist.get_rank()
    dist.barrier()
    dist.destroy_process_group()
    address = f"tcp://127.0.0.1:{port}"
    dist.init_process_group("gloo", address, timedelta(seconds=60), 2, rank)
    return Group()


def _lookout_thread():
    return next(each for each in threading.enumerate() if each.name == "shardq8-lookout")


def _one_leaves(port, leaver, how):
    group = _over_tcp(port)
    group.meet("shard")
    dist.barrier()
    if group.rank != leaver:
        with pytest.raises(LoneCallError, match="has exited"):
            group.meet("save")
    elif how == "destroy":
        dist.destroy_process_group()
        gc.collect()
    elif how == "stuck in destroy":  # as under NCCL
        thread = _lookout_thread()
        with mock.patch.object(dist.ProcessGroup, "shutdown", side_effect=lambda: thread.join(30)):
            dist.destroy_process_group()
        assert not thread.is_alive()


@pytest.mark.parametrize(
    ("leaver", "how"), [(0, "return"), (1, "return"), (0, "destroy"), (1, "stuck in destroy")]
)
def test_a_rank_that_exits_is_seen(leaver, how):
    ranks.run(_one_leaves, 2, programs.free_port(), leaver, how)


def _outlives_the_store(port, log):
    group = _over_tcp(port)
    watcher = meeting.venue_of(dist.group.WORLD).lookout
    watcher._pause = 60  # so that no read is on its way when the server closes
    time.sleep(0.3)
    dist.barrier()
    if group.rank == 1:
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT), 2)
        while not watcher.store_is_gone():
            time.sleep(0.01)
        with pytest.raises(LoneCallError, match="served the job's store has exited"):
            group.meet("save")


def test_a_rank_that_outlives_the_store_prints_no_stack_trace(tmp_path):
    ranks.run(_outlives_the_store, 2, programs.free_port(), tmp_path / "log")
    assert not (tmp_path / "log").read_text()


def _one_never_comes(port):
    group = _over_tcp(port)
    store = dist.group.WORLD.get_group_store()
    meeting.venue_of(dist.group.WORLD).timeout = timedelta(seconds=1)
    if group.rank == 0:
        with pytest.raises(LoneCallError, match="rank 1 did not call it within .* 0:00:01"):
            group.meet("save")
        store.set("done", "")
    store.wait(["done"])
    dist.barrier()


def test_waiting_ends_with_the_jobs_time_out():
    ranks.run(_one_never_comes, 2, programs.free_port())


def _after_a_restart():
    """The store still holds a meeting at which rank 1 of the last attempt was waiting."""
    world = dist.group.WORLD
    store = lookout.store_for(world, lookout.innermost(world.get_group_store()))
    if dist.get_rank() == 0:
        store.set("board", '["old", "load", 1, {}, {"0/gloo": [99, 1]}, "", null, 1]')
        store.set("rank/1", '["old", "stale", {}]')
        store.add("count/old", 1)
    dist.barrier()
    time.sleep(0.8 * dist.get_rank())
    assert Group().meet("load", "fresh") == ["fresh"] * 2


def test_what_an_earlier_attempt_left_in_the_store_is_ignored():
    ranks.run(_after_a_restart, 2)
