"""Gives each rank a network namespace of its own, and a link of limited speed to a switch.

It needs root and iproute2. The namespaces have no names, so Linux removes them and their links
when the ranks end, however they end. The machine's own interfaces are never touched.
"""

import ctypes
import os
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from tests import ranks

_CLONE_NEWNET = 0x40000000


def available() -> bool:
    """Root in a container often may not make namespaces, so this tries."""
    if not all(map(shutil.which, ("unshare", "ip", "tc"))):
        return False
    return not subprocess.run(["unshare", "--net", "true"], capture_output=True).returncode


def run(function: Callable[..., Any], size: int, *args: object, timeout: float = 120) -> list:
    """As `ranks.run`, but `function` may call `limit`."""
    with tempfile.TemporaryDirectory() as folder:
        return ranks.run(_in_namespace, size, f"{folder}/store", function, args, timeout=timeout)


def _command(line: str) -> None:
    subprocess.run(line.split(), check=True, timeout=30)


def _in_namespace(store: str, function: Callable[..., Any], args: tuple) -> Any:
    rank, size = dist.get_rank(), dist.get_world_size()
    # This thread moves, with all that it starts. The connections that are open stay on loopback.
    if ctypes.CDLL(None, use_errno=True).unshare(_CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "Cannot make a network namespace")
    pids = [None] * size
    dist.all_gather_object(pids, os.getpid())
    if rank == 0:
        _command("ip link add name switch type bridge")
        # With ARP the switch would answer for rank 0, whose data would then bypass its link.
        _command("ip link set dev switch arp off up")
        for port, pid in enumerate(pids):
            _command(f"ip link add name port{port} type veth peer name uplink netns {pid}")
            _command(f"ip link set dev port{port} master switch up")
    dist.barrier()
    _command(f"ip address add 10.0.0.{rank + 1}/24 dev uplink")
    _command("ip link set dev uplink up")
    _command("ip link set dev lo up")
    dist.barrier()
    dist.destroy_process_group()
    os.environ["GLOO_SOCKET_IFNAME"] = "uplink"
    dist.init_process_group(
        "gloo",
        store=dist.FileStore(store, size),
        rank=rank,
        world_size=size,
        timeout=timedelta(seconds=90),
    )
    return function(*args)


def limit(gigabits: float) -> None:
    """From now on each rank can send so many a second, and receive as many. Call it on all."""
    ports = [f"port{port}" for port in range(dist.get_world_size())] if dist.get_rank() == 0 else []
    for device in ("uplink", *ports):
        # The queue is long enough that TCP loses no packets.
        _command(f"tc qdisc add dev {device} root tbf rate {gigabits}gbit burst 256k limit 64m")
    dist.barrier()
