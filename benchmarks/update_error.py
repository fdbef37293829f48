"""How much the coding of gradients on the wire changes AdamW's update.

A model trains once, and the gradients of each quarter of its batches are recorded. Each contender
then reduces those, which takes a small part of the time that computing them again would.
"""

import functools
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn

from benchmarks import batches, contenders
from shardq8.optim.options import MIN_8BIT_SIZE

PARTS = 4


def _keep(places: Iterator[Tensor], stride: int, grad: Tensor) -> None:
    torch.mul(grad[::stride], PARTS, out=next(places))


def record(name: str, steps: int, stride: int, path: Path) -> None:
    """Keeps every `stride`-th row of each matrix. Whole rows keep the wire's blocks as they are."""
    task = batches.make_task(name, seed=0)
    embedding = next(each for each in task.model.modules() if isinstance(each, nn.Embedding))
    # Smaller tensors travel as they are, and would flatter the result.
    large = [p for p in task.model.parameters() if p[::stride].numel() >= MIN_8BIT_SIZE]
    weights = [embedding.weight, *(p for p in large if p is not embedding.weight)]
    # Made at once. Thousands of small, lasting copies would keep the heap from shrinking.
    stacked = [torch.empty(steps, PARTS, *weight[::stride].shape) for weight in weights]
    for weight, kept in zip(weights, stacked, strict=True):
        weight.register_hook(functools.partial(_keep, iter(kept.flatten(0, 1)), stride))
    looked_up = torch.zeros(steps, embedding.num_embeddings, dtype=torch.bool)
    optimizer = torch.optim.AdamW(task.model.parameters(), **task.hyper, fused=True)
    for step in range(steps):
        tokens: list[Tensor] = []
        with embedding.register_forward_pre_hook(lambda _, ids, to=tokens: to.extend(ids)):
            for index in range(PARTS):
                with batches.part(index, PARTS):
                    (task.batch_loss(step) / PARTS).backward()
        looked_up[step, torch.cat(tokens)] = True
        optimizer.step()
        optimizer.zero_grad()
    torch.save((stacked, looked_up[:, ::stride].sum(0) <= max(steps // 10, 1)), path)


class _Replay(nn.Module):
    def __init__(self, like: list[Tensor]) -> None:
        super().__init__()
        self.weights = nn.ParameterList(map(torch.zeros_like, like))

    def forward(self, gradients: list[Tensor]) -> Tensor:
        """A loss whose gradients are the given ones."""
        return sum((w * grad).sum() for w, grad in zip(self.weights, gradients, strict=True))


def errors(name: str, path: Path) -> list[float]:
    """Relative L2 errors: overall and in rare rows, for all steps and then for the second half.

    Adam's first update is the gradient's sign, so the first steps magnify any error.
    Call it on every rank.
    """
    recorded, is_rare = torch.load(path, mmap=True)
    module = _Replay([each[0, 0] for each in recorded])
    optimizer = torch.optim.AdamW(module.parameters())
    model = contenders.wrap(name, module, optimizer)
    # With weights of zero and a learning rate of 1, a step leaves its update in the weights.
    updates = torch.zeros(2, sum(weight.numel() for weight in module.weights))
    adam = torch.optim.AdamW([updates], lr=1, weight_decay=0, fused=True)
    rare = is_rare.repeat_interleave(module.weights[0].shape[1]).nonzero().flatten()
    squares = []
    for step in zip(*recorded, strict=True):
        local = [parts.chunk(dist.get_world_size())[dist.get_rank()].mean(0) for parts in step]
        model(local).backward()
        reduced = [getattr(p.grad, "full_tensor", p.grad.clone)().flatten() for p in module.weights]
        optimizer.step()  # which moves the rounding noise on
        optimizer.zero_grad()
        exact = torch.cat([parts.mean(0).flatten() for parts in step])
        updates.zero_().grad = torch.stack([exact, torch.cat(reduced)])
        adam.step()
        both = torch.stack([updates[1] - updates[0], updates[0]]).square()
        squares.append(torch.stack([both.sum(1), both[:, rare].sum(1)]))
    spans = squares, squares[len(squares) // 2 :]
    return [float((error / size).sqrt()) for span in spans for error, size in sum(span)]
