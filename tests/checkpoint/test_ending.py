"""A background save is finished even if the program does not wait for it."""

import time

import torch.distributed as dist

import shardq8
from shardq8.checkpoint.format import sharded_write
from tests.checkpoint.common import sharded_run


def _ends_at_once(path):
    """Rank 0's save is in a collective when the group is destroyed, and rank 1's has not begun."""
    run, write, rank = sharded_run(1), sharded_write.write, dist.get_rank()

    def write_late(*arguments):
        while rank and dist.is_initialized():
            time.sleep(0.01)
        write(*arguments)

    sharded_write.write = write_late
    shardq8.save(path, *run, "sharded", "whole", background=True)
    time.sleep(0.2)
    dist.destroy_process_group()


def test_a_background_save_outlasts_the_process_group(on_devices, tmp_path):
    on_devices(_ends_at_once, 2, tmp_path / "ckpt")
    assert shardq8.load(tmp_path / "ckpt", *sharded_run()) == "whole"
