"""A safe end over gloo, for programs that use neither shardq8.shard nor shardq8.save."""

import time

import torch.distributed as dist


def disconnect() -> None:
    dist.destroy_process_group()
    # gloo's threads abort the process if they free a collective's tensors while Python exits.
    time.sleep(0.5)
