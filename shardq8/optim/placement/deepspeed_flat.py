"""DeepSpeed's ZeRO, which swaps an optimizer's parameters for flat partitions of them.

A partition runs across parameters, and DeepSpeed steps each by itself. Element-wise rules do not
care. Whatever needs whole parameters or all gradients would be wrong, and is refused.
"""

import warnings
from collections.abc import Collection, Iterable, Sequence

from torch import Tensor, nn

from shardq8.optim.placement.base import Placement

_OWN_GROUP = 'Put them in a param group of their own with codec="fp32".'


def placement(partition: Tensor) -> Placement:
    """Places a partition as if it were whole. SwapDetector refuses what needs the other ranks."""
    return Placement(0, partition.numel())


class SwapDetector:
    """Remembers what the optimizer held before any swap. Pickles depend on its attributes."""

    def __init__(self) -> None:
        self._had_parameters = self._had_small = self._had_stable = False

    def note(
        self, params: Iterable[Tensor], least_size: int | None, fp32: Collection[Tensor]
    ) -> None:
        """`least_size` is the group's `min_8bit_size`, or None if it quantizes nothing."""
        for param in params:
            self._had_parameters |= isinstance(param, nn.Parameter)
            if least_size is not None and param.requires_grad:
                # deepspeed.zero.Init leaves parameters empty.
                self._had_small |= getattr(param, "ds_numel", param.numel()) < least_size
                self._had_stable |= param in fp32

    def is_swapped(self, params: Sequence[Tensor]) -> bool:
        return self._had_parameters and all(
            not isinstance(param, nn.Parameter) and param.dim() == 1 for param in params
        )

    def check_norm(self, params: Sequence[Tensor]) -> None:
        if self.is_swapped(params):
            raise RuntimeError(
                "grad_norm and clip_grad_norm_ cannot see the gradients of flat partitions. Set "
                "DeepSpeed's gradient_clipping, and read engine.get_global_grad_norm()."
            )

    def check_step(self, optimizer_name: str, needs_wholes: bool, skips_nonfinite: bool) -> None:
        """Refuses, or warns of, what a step on flat partitions would get wrong."""
        if needs_wholes:
            raise RuntimeError(
                f"{optimizer_name} needs each parameter as a whole, which DeepSpeed's "
                "flat partitions hide. Use FSDP2 or shardq8.shard."
            )
        if skips_nonfinite:
            raise RuntimeError(
                "skip_nonfinite would skip one flat partition and step the others. Use DeepSpeed's "
                'own check: "fp16", or "check_grad_overflow" under "bf16".'
            )
        if self._had_stable:
            raise RuntimeError(
                "The parameters of a StableEmbedding cannot keep fp32 state inside DeepSpeed's "
                f"flat partitions. {_OWN_GROUP}"
            )
        if self._had_small:
            self._had_small = False
            warnings.warn(
                "Parameters below min_8bit_size get 8-bit state inside DeepSpeed's flat "
                f"partitions. {_OWN_GROUP} To accept it, pass min_8bit_size=0.",
                RuntimeWarning,
                stacklevel=1,
            )
