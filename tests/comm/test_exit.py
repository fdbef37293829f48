"""Run as a program, this forks short jobs that exit right after a save."""

import gc
import os
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import shardq8
from tests import programs


def _job(rank, port, path):
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
    module = torch.nn.Linear(80, 80)
    model, optimizer = shardq8.shard(module, torch.optim.AdamW(module.parameters()))
    os.kept_until_exit = model  # and with it the group's threads
    model(torch.randn(2, 80)).sum().backward()
    shardq8.save(path, model, optimizer, "sharded")
    dist.destroy_process_group()


def _main(path):
    # One core and a main thread that keeps the GIL make about one job in four lose the race.
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    sys.setswitchinterval(5)
    torch.optim.AdamW([torch.zeros(1)])  # its imports are slow, so the jobs inherit them
    gc.freeze()
    for _ in range(8):
        port, children = programs.free_port(), []
        for rank in range(2):
            if not (child := os.fork()):
                _job(rank, port, path)
                sys.exit(0)
            children.append(child)
        print("status", *(os.waitpid(child, 0)[1] for child in children), flush=True)


@pytest.mark.skipif(sys.platform != "linux", reason="it sets the CPU affinity")
def test_a_job_that_ends_with_a_save_exits_cleanly(tmp_path):
    output = programs.run(sys.executable, __file__, tmp_path / "c", GLOO_SOCKET_IFNAME="lo")
    assert output.count("status 0 0") == 8, output


if __name__ == "__main__":
    _main(Path(sys.argv[1]))
