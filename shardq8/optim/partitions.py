"""Notices when an engine has swapped the parameters for flat partitions, as DeepSpeed's ZeRO does.

A partition runs across parameters, and the engine steps each by itself. Element-wise rules do not
care. Whatever needs whole parameters or all gradients would be wrong, and is refused.
"""

import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from torch import nn

from shardq8.rules import Layerwise

if TYPE_CHECKING:
    from shardq8.optim.base import Optimizer8bit

_OWN_GROUP = 'Put them in a param group of their own with codec="fp32".'


class PartitionGuard:
    def __init__(self) -> None:
        self._had_parameters = self._had_small = self._had_stable = False

    def note(self, optimizer: "Optimizer8bit", group: Mapping[str, Any]) -> None:
        """Remembers what a group held before any swap."""
        quantizes = group["codec"] != "fp32" and optimizer._rule(group).slots
        for param in group["params"]:
            self._had_parameters |= isinstance(param, nn.Parameter)
            if quantizes and param.requires_grad:
                # deepspeed.zero.Init leaves parameters empty.
                size = getattr(param, "ds_numel", param.numel())
                self._had_small |= size < group["min_8bit_size"]
                self._had_stable |= param in optimizer._fp32_params

    def _is_swapped(self, optimizer: "Optimizer8bit") -> bool:
        return self._had_parameters and all(
            param.dim() == 1 and not isinstance(param, nn.Parameter)
            for group in optimizer.param_groups
            for param in group["params"]
        )

    def check_norm(self, optimizer: "Optimizer8bit") -> None:
        if self._is_swapped(optimizer):
            raise RuntimeError(
                "grad_norm and clip_grad_norm_ cannot see the gradients of flat partitions. Set "
                "DeepSpeed's gradient_clipping, and read engine.get_global_grad_norm()."
            )

    def check_step(self, optimizer: "Optimizer8bit") -> None:
        if not self._is_swapped(optimizer):
            return
        groups = [optimizer.defaults | group for group in optimizer.param_groups]
        if isinstance(optimizer._rule(groups[0]), Layerwise):
            raise RuntimeError(
                f"{type(optimizer).__name__} needs the norm of each parameter, which DeepSpeed's "
                "flat partitions hide. Use FSDP2 or shardq8.shard."
            )
        if any(group["skip_nonfinite"] for group in groups):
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
