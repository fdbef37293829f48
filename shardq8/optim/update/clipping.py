"""The global norm of the gradients, and the clip factor that waits for the next step's kernel."""

import contextlib
import math
import warnings
import weakref
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from shardq8._compat import torch_private
from shardq8.optim.placement.base import ALONE, Owners
from shardq8.optim.placement.dtensor import Spread
from shardq8.optim.shard import Shard


class PendingClip:
    """A clip factor, which holds for the gradients that it was measured on and for no later ones.

    The optimizer cannot count on being told: GradScaler skips `step`, and a module has a
    `zero_grad` of its own. Once a step has found its gradients changed, later factors are applied
    to the gradients at once, as by torch's function.
    """

    def __init__(self) -> None:
        self._is_eager = False
        self._factor: Tensor | None = None
        self._versions: dict[int, tuple[weakref.ref[Tensor], int]] = {}

    def hold(self, factor: Tensor, params: Sequence[Tensor]) -> None:
        version, grads = torch_private.version, _grads(params)
        is_inference = any(grad.is_inference() for grad in grads)  # these hide their changes
        if is_inference or self._is_eager:
            with torch.inference_mode() if is_inference else contextlib.nullcontext():
                for grad in grads:
                    grad.mul_(factor.to(grad.device))
            return
        self._factor = factor
        self._versions = {id(grad): (weakref.ref(grad), version(grad)) for grad in grads}

    def drop(self) -> None:
        self._factor, self._versions = None, {}

    def take(self, params: Sequence[Tensor]) -> Tensor | None:
        """Returns the factor for a step that begins now."""
        factor = self.factor_for(params, stepping=True)
        self.drop()
        return factor

    def factor_for(self, params: Sequence[Tensor], stepping: bool = False) -> Tensor | None:
        """Returns the factor if it holds for every gradient. If only for some, it scales those."""
        if self._factor is None:
            return None
        factor, grads, untouched, edited = self._factor, _grads(params), [], False
        for grad in grads:
            reference, version = self._versions.get(id(grad), (None, None))
            if reference is not None and reference() is grad:
                if version == torch_private.version(grad):
                    untouched.append(grad)
                else:
                    edited = True
        if len(untouched) == len(grads):
            return factor
        self.drop()
        self._is_eager |= stepping
        for grad in untouched:
            grad.mul_(factor.to(grad.device))
        # Outside this range nothing was clipped, or the gradients had overflowed.
        if (edited or stepping) and 0 < factor < 1:
            warnings.warn(
                "Gradients changed after optimizer.clip_grad_norm_, which takes effect "
                "in the step, so this once they were not clipped. Call it last, or use "
                "torch.nn.utils.clip_grad_norm_.",
                RuntimeWarning,
                stacklevel=1,
            )
        return None


def _grads(params: Sequence[Tensor]) -> list[Tensor]:
    return [grad for param in params if (grad := param.grad) is not None]


def grad_norm(shards: Sequence[Shard], order: float) -> Tensor:
    """Returns a plain tensor. Unlike torch's norm, it takes parameters with different owners."""
    grads = [(shard, grad) for shard in shards if (grad := shard.param.grad) is not None]
    asked = [shard for shard, _ in grads] or shards[:1]
    if all(shard.placement.grad_owners is ALONE for shard in asked):
        return torch.nn.utils.get_total_norm([grad for _, grad in grads], order)
    if not order > 0:
        raise ValueError(f"norm_type must be positive for sharded gradients, not {order}.")
    held: dict[Owners, list[Tensor]] = defaultdict(list)
    known: list[Tensor] = []
    for shard, grad in grads:
        local = shard.placement.grad_for_norm(shard.param, grad, order)
        if order == 2 and shard.placement.knows_norm(grad):
            known.append(grad)
        else:
            held[shard.placement.grad_owners].append(local)
    if known:
        held[ALONE].append(torch.stack(list(torch_private.each_norm(known))))
    if not held:
        held[asked[0].placement.grad_owners].append(torch.zeros(1, device=asked[0].param.device))
    for owners in held:
        if not isinstance(owners, Spread):  # whose collective is part of every step that clips
            owners.meet("optimizer.grad_norm or clip_grad_norm_")
    parts = [_norm(local, owners, order) for owners, local in held.items()]
    together = torch.stack([part.to(asked[0].param.device) for part in parts])
    return torch.linalg.vector_norm(together, order).float()


def _norm(local: Sequence[Tensor], owners: Owners, order: float) -> Tensor:
    filled = [values for values in local if values.numel()] or [local[0].new_zeros(1)]
    norms = torch.stack(list(torch_private.each_norm(filled, order))).double()
    if order != math.inf:
        return owners.reduce(norms.pow(order).sum()) ** (1 / order)
    # A maximum over ranks may drop a NaN, so it travels as a flag.
    largest, has_nan = owners.reduce(
        torch.stack([norms.max(), norms.isnan().any().double()]), "MAX"
    )
    return largest.masked_fill(has_nan > 0, math.nan)
