"""Sparse gradients, which cannot go in a bucket."""

import torch
from torch import Tensor, nn

from shardq8.comm.group import Group


def sparse_parameters(module: nn.Module) -> list[Tensor]:
    """Finds the weights with sparse gradients, in the way that DDP does."""
    embeddings = (m for m in module.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag))
    return list(dict.fromkeys(each.weight for each in embeddings if each.sparse))


def average(param: Tensor, group: Group) -> None:
    """Averages one over the ranks. A rank without a gradient must call this too."""
    grad = param.grad
    if grad is None:
        rows, values = param.new_empty(1, 0, dtype=torch.int64), param.detach()[:0]
        grad = torch.sparse_coo_tensor(rows, values, param.shape, check_invariants=False)
    mean = grad / group.size
    group.start_sum(mean, None).wait()
    if param.grad is not None or mean.coalesce().indices().numel():
        param.grad = mean
