"""Small models, and ways to compare them."""

import itertools

import torch
from torch import nn

from shardq8.optim.state.param_state import stored_in
from tests import ranks


class Awkward(nn.Module):
    """Parameters of every difficult kind. Its loss is linear, so its gradients are chosen ones."""

    def __init__(self, dtype=torch.float32):
        super().__init__()
        self.huge = nn.Parameter(torch.randn(301, 67).to(dtype))
        self.transposed = nn.Parameter(torch.randn(70, 75).to(dtype).t())
        self.conv = nn.Parameter(torch.randn(24, 20, 3, 3).to(memory_format=torch.channels_last))
        self.one_block_over = nn.Parameter(torch.randn(4097).to(dtype))
        self.small = nn.Parameter(torch.randn(100))
        self.scalar = nn.Parameter(torch.randn(()))
        self.empty = nn.Parameter(torch.randn(0, 3))
        self.frozen = nn.Parameter(torch.randn(5000), requires_grad=False)
        self.tied = self.huge
        self.register_buffer("counter", torch.zeros((), dtype=torch.int64))
        self.to(ranks.device())

    def forward(self, seed):
        generator = torch.Generator().manual_seed(seed)
        loss = 0
        for param in self.parameters():
            noise = torch.randn(param.shape, generator=generator, device="cpu").to(param)
            loss = loss + (param * noise).sum().float()
        return loss


def train(model, optimizer, steps, first=0):
    """Assigns the same gradients on every rank, as a reduction would leave them."""
    module = getattr(model, "module", model)
    for step in range(first, first + steps):
        generator = torch.Generator().manual_seed(step)
        for param in module.parameters():
            noise = torch.randn(param.shape, generator=generator, device="cpu")
            param.grad = noise.to(param) if param.requires_grad else None
        optimizer.step()


def mlp(*widths):
    layers = [nn.Linear(a, b) for a, b in itertools.pairwise(widths)]
    return nn.Sequential(*[part for layer in layers for part in (layer, nn.Tanh())][:-1]).to(
        ranks.device()
    )


def assert_identical(actual, expected, where=()):
    """Nested containers with the same bits in every tensor."""
    if isinstance(expected, torch.Tensor):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), where
        as_bytes = [t.detach().cpu().flatten().contiguous() for t in (actual, expected)]
        assert not actual.numel() or torch.equal(*(t.view(torch.uint8) for t in as_bytes)), where
    elif isinstance(expected, dict):
        actual, expected = stored_in(actual), stored_in(expected)
        assert actual.keys() == expected.keys(), where
        for key in expected:
            assert_identical(actual[key], expected[key], (*where, key))
    elif isinstance(expected, list | tuple):
        assert len(actual) == len(expected), where
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert_identical(*pair, (*where, index))
    else:
        assert actual == expected, where


def without_names(state_dict):
    """An optimizer that was never sharded does not know its parameters' names."""
    return {key: {**entry, "name": None} for key, entry in state_dict["state"].items()}
