"""A small byte-level transformer and its data, shared by the examples."""

from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn
from torch.nn import functional


def read_text(path: Path | None) -> Tensor:
    """A file's bytes, or by default the language reference that ships with Python."""
    content = path.read_bytes() if path else "\n".join(topics.values()).encode()
    if len(content) < 1000:
        raise ValueError(f"{str(path)!r} has {len(content)} bytes. Training needs at least 1000.")
    return torch.frombuffer(bytearray(content), dtype=torch.uint8)


def random_windows(text: Tensor, count: int, length: int, seed: int) -> Tensor:
    """`count` rows of `length + 1` bytes: the inputs, and one more for the last target."""
    generator = torch.Generator().manual_seed(seed)
    starts = torch.randint(len(text) - length, (count,), generator=generator)
    return text.unfold(0, length + 1, 1)[starts]


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.heads = max(width // 32, 1)
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class TinyLM(nn.Module):
    def __init__(self, width: int = 128, depth: int = 4, length: int = 64) -> None:
        super().__init__()
        self.embedding: nn.Module = nn.Embedding(256, width)
        self.positions = nn.Parameter(torch.randn(length, width) * 0.3)
        self.blocks = nn.Sequential(*[Block(width) for _ in range(depth)])
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 256))

    def forward(self, windows: Tensor) -> Tensor:
        """The mean loss of predicting each byte from those before it."""
        inputs, targets = windows[:, :-1].long(), windows[:, 1:].long()
        hidden = self.blocks(self.embedding(inputs) + self.positions[: inputs.shape[1]])
        return functional.cross_entropy(self.head(hidden).flatten(0, 1).float(), targets.flatten())
