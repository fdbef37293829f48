"""How the torchrun examples end."""

import time

import torch.distributed as dist


def disconnect() -> None:
    dist.destroy_process_group()
    # gloo's threads abort the process if they free a collective's tensors while Python exits.
    time.sleep(0.5)
