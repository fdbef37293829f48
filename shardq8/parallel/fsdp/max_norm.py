"""An embedding with `max_norm` shrinks the rows that it looks up, which differ by rank."""

from typing import Any

import torch
from torch import nn

from shardq8._compat import fsdp_private
from shardq8.parallel.fsdp.units import Weight


class MaxNorm:
    """Has the owner of each row shrink it if any rank looked it up, as one process would."""

    def __init__(self, module: nn.Embedding | nn.EmbeddingBag, weight: Weight) -> None:
        self._module, self._weight = module, weight
        self._looked_up = torch.zeros(module.num_embeddings, device=weight.split.device)

    def note_lookup(self, _: nn.Module, args: Any, kwargs: Any) -> None:
        indices = args[0] if args else kwargs["input"]
        self._looked_up.index_fill_(0, indices.reshape(-1).to(self._looked_up.device).long(), 1)

    def apply_for_all_ranks(self) -> None:
        """Call it on every rank."""
        bound, split, rows = self._module.max_norm, self._weight.split, self._weight.rows
        with fsdp_private.bookkeeping():
            split.world.all_reduce(self._looked_up)
            if bound is not None:
                norms = torch.linalg.vector_norm(rows, self._module.norm_type, 1)
                shrinks = (split.own_rows(self._looked_up) > 0) & (norms > bound)
                rows.mul_(torch.where(shrinks, bound / (norms + 1e-7), 1)[:, None])
                split.may_be_written = True
            self._looked_up.zero_()
