"""Fails unless two ranks can exchange a GPU's tensors in each way that shardq8 does."""

import torch
import torch.distributed as dist

from shardq8.comm.group import Group
from tests import ranks


def exchange():
    group, device = Group(home=ranks.device()), ranks.device()
    own = torch.arange(4.0, device=device) + 10 * group.rank
    assert group.all_gather_into(own.new_empty(8), own).wait().sum() == 52
    assert group.reduce_scatter(own).wait().tolist() == [[10, 12], [14, 16]][group.rank]
    assert group.all_to_all(own).wait().tolist() == [[0, 1, 10, 11], [2, 3, 12, 13]][group.rank]
    group.all_reduce(own)
    assert own.tolist() == [10, 12, 14, 16]
    return f"{device} over {dist.get_backend()}"


if __name__ == "__main__":
    from tests.gpu_check import probe  # under this name a rank can import the function

    print(*ranks.run(probe.exchange, 2, transport="nccl"), sep="\n")
