"""The pretend NCCL's averages and its all-to-all of unequal parts give what NCCL's would."""

import pytest
import torch
import torch.distributed as dist

from tests import pretend_gpu, ranks

SENT = [[0, 2, 1], [0, 0, 0], [0, 3, 0]]
"""Rank i sends SENT[i][j] rows to rank j. So rank 1 sends nothing, and rank 0 receives nothing."""


def _exchange(device):
    rank = dist.get_rank()
    expected = [row[rank] for row in SENT]
    own = (torch.arange(2 * sum(SENT[rank])) + 10 * rank).to(device, torch.uint8).view(-1, 2)
    dist.all_to_all_single(received := own.new_empty(sum(expected), 2), own, expected, SENT[rank])
    return received.tolist()


def _on_gpus():
    device = ranks.device()
    large = torch.full((4,), 60000.0, dtype=torch.float16, device=device)
    dist.all_reduce(large, dist.ReduceOp.AVG)
    if pretend_gpu.is_plugged_in():  # a real one would hang
        one = torch.ones(1, device=device)
        with pytest.raises(RuntimeError, match="but expect"):
            dist.all_to_all_single(one.clone(), one, [1, 0, 0], [0, 1, 0])
    return _exchange(device), large[0].item()


@pytest.mark.nccl
def test_unequal_parts_arrive_as_over_gloo_and_an_average_does_not_overflow():
    parts, means = zip(*ranks.run(_on_gpus, 3, transport="nccl"), strict=True)
    assert list(parts) == ranks.run(_exchange, 3, "cpu")
    assert means == pytest.approx([60000] * 3, rel=2e-3)
