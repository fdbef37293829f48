"""The stable embedding layer (Dettmers et al., arXiv 2110.02861)."""

import weakref
from typing import Any

from torch import Tensor, nn

# An optimizer sees only parameters, and a mark on one would not survive a deep copy or tying.
_live: weakref.WeakSet["StableEmbedding"] = weakref.WeakSet()


class StableEmbedding(nn.Embedding):
    """nn.Embedding with Xavier-uniform weights, a layer norm after it, and fp32 optimizer state.

    Add position embeddings to its output, after the norm.
    """

    def __init__(self, num_embeddings: int, embedding_dim: int, *args: Any, **kwargs: Any) -> None:
        super().__init__(num_embeddings, embedding_dim, *args, **kwargs)
        self.norm = nn.LayerNorm(embedding_dim, device=self.weight.device, dtype=self.weight.dtype)
        _live.add(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        _live.add(self)

    def reset_parameters(self) -> None:
        nn.init.xavier_uniform_(self.weight)
        if self.padding_idx is not None:
            nn.init.zeros_(self.weight[self.padding_idx])

    def forward(self, input: Tensor) -> Tensor:
        return self.norm(super().forward(input))


def stable_parameters() -> set[Tensor]:
    """Those of every StableEmbedding in this process."""
    return {param for module in _live for param in module.parameters()}
