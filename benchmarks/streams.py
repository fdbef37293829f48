"""Seeded streams of gradients. Each yields, step by step, one gradient per tensor."""

import functools
from collections.abc import Callable, Iterator
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn

Stream = Callable[[int], Iterator[list[Tensor]]]
"""Takes the number of steps."""

_SHAPE = (32, 256)
_CONTEXT, _WIDTH, _BATCH = 32, 64, 16


class _LanguageModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(256, _WIDTH), nn.Embedding(_CONTEXT, _WIDTH)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(
                _WIDTH, 4, 4 * _WIDTH, 0.0, "gelu", batch_first=True, norm_first=True
            )
            for _ in range(2)
        )
        self.head = nn.Sequential(nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, 256))

    def forward(self, text: Tensor) -> Tensor:
        hidden = self.tokens(text) + self.places.weight
        mask = nn.Transformer.generate_square_subsequent_mask(_CONTEXT)
        for layer in self.layers:
            hidden = layer(hidden, mask, is_causal=True)
        return self.head(hidden)


@functools.cache
def _recorded(steps: int) -> list[list[Tensor]]:
    text = torch.tensor(list("".join(topics[name] for name in sorted(topics)).encode()))
    windows, record = text.unfold(0, _CONTEXT + 1, 1), []
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = _LanguageModel()
        optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
        for _ in range(steps):
            batch = windows[torch.randint(len(windows), (_BATCH,))]
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(batch[:, :-1]).mT, batch[:, 1:]).backward()
            optimizer.step()
            # Smaller tensors keep fp32 state in every library, and would flatter all of them.
            record.append([p.grad for p in model.parameters() if p.numel() >= 4096])
    return record


def language_model(steps: int) -> Iterator[list[Tensor]]:
    """A small transformer that fp32 AdamW trains on the bytes of Python's reference manual."""
    return iter(_recorded(steps))


def _noise(scale: Callable[[int, int, torch.Generator], Tensor | float]) -> Stream:
    """Gaussian noise times `scale(step, steps, generator)`."""

    def stream(steps: int) -> Iterator[list[Tensor]]:
        generator = torch.Generator().manual_seed(0)
        for step in range(steps):
            yield [torch.randn(_SHAPE, generator=generator) * scale(step, steps, generator)]

    return stream


def _every(period: int, factor: float) -> Tensor:
    return torch.where(torch.arange(_SHAPE[1]) % period == 0, factor, 1.0)


def outliers(factor: float) -> Stream:
    """One element in 128 is always `factor` times larger than the rest."""
    return _noise(lambda *_: _every(128, factor))


def spike(factor: float) -> Stream:
    """One element in 128 is `factor` times larger for a single step."""
    return _noise(lambda step, steps, _: _every(128, factor) if step == steps // 4 else 1.0)


def magnitude(size: float) -> Stream:
    return _noise(lambda *_: size)


def log_normal(sigma: float) -> Stream:
    scales = (sigma * torch.randn(_SHAPE, generator=torch.Generator().manual_seed(1))).exp()
    return _noise(lambda *_: scales)


HOSTILE: dict[str, Stream] = {
    "log-normal scales": log_normal(2),
    **{f"outliers of 1e{power}": outliers(10.0**power) for power in (3, 6, 9)},
    **{f"one spike of 1e{power}": spike(10.0**power) for power in (3, 6, 9)},
    "half drops 100-fold": _noise(lambda step, steps, _: _every(2, 0.01 ** (step > steps // 4))),
    "sparse rows": _noise(lambda _, __, rng: torch.rand(_SHAPE[0], 1, generator=rng) < 0.05),
    "half is zero": _noise(lambda *_: _every(2, 0.0)),
    **{f"magnitude 1e{power}": magnitude(10.0**power) for power in (-20, -10, 18)},
}
