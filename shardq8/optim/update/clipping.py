"""The clip factor, between `clip_grad_norm_` and the kernel that applies it."""

import contextlib
import warnings
import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

from shardq8._compat import torch_private


class PendingClip:
    """It holds for the gradients that it was measured on, and never for later ones.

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
        """The factor for a step that begins now."""
        factor = self.factor_for(params, stepping=True)
        self.drop()
        return factor

    def factor_for(self, params: Sequence[Tensor], stepping: bool = False) -> Tensor | None:
        """The factor, if it holds for every gradient. If only for some, they are multiplied now."""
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
