"""Keeps the benchmarks of the network working, and checks the counters that they rest on."""

import importlib
import json
import re
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

from benchmarks import cluster, namespaces, sockets, traffic
from tests import ranks

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's counters")
needs_namespaces = pytest.mark.skipif(not namespaces.available(), reason="needs root and iproute2")
TINY = ("--layers=2", "--width=256", "--steps=1", "--ranks=2")


@pytest.fixture
def benchmark(monkeypatch, capsys):
    def run(name, *options):
        monkeypatch.setattr(sys, "argv", [name, *options])
        importlib.import_module(f"benchmarks.{name}").main()
        return capsys.readouterr().out

    # A sweep's worker would take seconds to start a server of its own for the ranks.
    monkeypatch.setattr("benchmarks.sweep.run", lambda work, cases, _: list(map(work, cases)))
    return run


def _row(table, name):
    """The cells after the one that holds `name`."""
    rows = (re.split(r"  +", line) for line in table.splitlines())
    return next(row[row.index(name) + 1 :] for row in rows if name in row)


def _send_known_sizes():
    def work():
        for sender, receiver, size in ((0, 1, 100_000), (3, 0, 300_000)):
            if dist.get_rank() == sender:
                dist.send(torch.zeros(size, dtype=torch.uint8), receiver)
            elif dist.get_rank() == receiver:
                dist.recv(torch.zeros(size, dtype=torch.uint8), sender)

    return sockets.bytes_sent(work)


def test_bytes_are_counted_by_sender_and_receiver():
    sent = ranks.run(_send_known_sizes, 4)[0]
    expected = torch.zeros(4, 4, dtype=torch.int64)
    expected[0, 1], expected[3, 0] = 100_000, 300_000
    torch.testing.assert_close(sent, expected, rtol=0, atol=2000)
    assert sockets.crossing(sent, [0, 0, 1, 1]) == pytest.approx(300_000, rel=0.02)


def test_between_two_torchrun_agents_shard_size_sends_only_a_part_of_the_gradient(benchmark):
    # Two of a ring's four links cross, and each carries 2 * 3/4 of a gradient of 4 bytes. In a
    # group, each of four ranks sends its half of the gradient across, and no weights.
    expected = {"DDP": 12, "stage 1, shard_size=2": 8, "stage 2, shard_size=2": 8}
    expected["compress"] = expected["compress, shard_size=2"] = 4 * 1.0625 / 2
    options = ("--dtypes=fp32", "--layers=2", "--width=512", "--contenders", *expected)
    table = benchmark("nodes", *options)
    found = {name: float(_row(table, name)[0]) for name in expected}
    assert found == pytest.approx(expected, rel=0.03)


def test_traffic_is_given_over_ddps(benchmark):
    options = (
        "--links=loopback",
        "--dtypes=fp32",
        "--contenders",
        "bf16_compress_hook",
        "PowerSGD",
    )
    table = benchmark("traffic", "measured", *TINY, *options)
    assert float(_row(table, "bf16_compress_hook")[3]) == pytest.approx(0.5, abs=0.01)
    assert float(_row(table, "PowerSGD")[3]) < 0.05


def _through_the_switch():
    traffic.transfer_rates(1, 100_000)
    queues = json.loads(subprocess.check_output(["tc", "-json", "-statistics", "qdisc"]))
    return {queue["dev"]: queue["bytes"] for queue in queues if queue["kind"] == "tbf"}


@needs_namespaces
def test_all_that_a_rank_sends_and_receives_passes_a_limiter():
    passed = namespaces.run(_through_the_switch, 3)[0]
    transfers = {"uplink": 4, "port0": 3, "port1": 3, "port2": 1}
    assert all(passed[device] > count * 100_000 for device, count in transfers.items()), passed


def test_computed_times_match_a_sum_by_hand(benchmark):
    # 14 GB cross a link of 3.125 GB/s twice, less the 64th that a GPU keeps.
    assert _row(benchmark("traffic", "computed"), "25 Gbit Ethernet")[:2] == ["64", "8,820"]
    times = cluster.seconds(512, cluster.NETWORKS["25 Gbit Ethernet"])
    assert times["compress"] < times["both"] < times["shard_size=8"] < times["DDP, stage 2"]


def test_an_exact_wire_has_no_error_and_a_rounding_one_has(benchmark):
    options = ("--tasks=lm", "--steps=2", "--ranks=2", "--contenders", "DDP", "bf16_compress_hook")
    table = benchmark("compression", "error", *options)
    assert _row(table, "DDP")[2:] == ["0.00%"] * 4
    assert _row(table, "bf16_compress_hook")[2] != "0.00%"


def test_the_loss_does_not_depend_on_how_a_batch_is_split(benchmark):
    options = ("--tasks=lm", "--steps=3", "--seeds=1", "--ranks=2", "--contenders=stage 2")
    table = benchmark("compression", "loss", *options)
    assert abs(float(_row(table, "stage 2 (control)")[-1])) < 1e-4
