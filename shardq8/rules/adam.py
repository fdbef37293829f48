import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from shardq8.rules.base import Rule, Slot

_SLOTS = (
    Slot("exp_avg", signed=True, relative_to=1),
    Slot("exp_avg_sq", signed=False),
    Slot("max_exp_avg_sq", signed=False),
)


@dataclass(frozen=True)
class Adam(Rule):
    """Adam, with L2 or decoupled weight decay.

    g = grad + l2 w
    m = beta1 m + (1 - beta1) g
    v = beta2 v + (1 - beta2) g^2
    w = (1 - lr decay) w - lr m / (1 - beta1^t) / (sqrt(v / (1 - beta2^t)) + eps)

    With `amsgrad`, the largest v so far takes v's place in the last line.
    """

    amsgrad: bool = False

    @property
    def native(self) -> str:
        return f"Adam<{str(self.amsgrad).lower()}>"

    @property
    def slots(self) -> tuple[Slot, ...]:
        return _SLOTS if self.amsgrad else _SLOTS[:2]

    @property
    def witness(self) -> int:
        return 1

    def hyperparameters(self, group: Mapping[str, Any]) -> tuple[float, ...]:
        beta1, beta2 = map(float, group["betas"])
        weight_decay = float(group["weight_decay"])
        l2, decay = (0.0, weight_decay) if group["decoupled_weight_decay"] else (weight_decay, 0.0)
        return beta1, beta2, float(group["eps"]), l2, decay, -1.0 if group["maximize"] else 1.0

    def update(
        self,
        weight: Tensor,
        grad: Tensor,
        state: Sequence[Tensor],
        lr: float,
        hyperparameters: Sequence[float],
        step: int,
    ) -> tuple[Tensor, list[Tensor]]:
        beta1, beta2, eps, l2, decay, direction = hyperparameters
        # No lerp or addcmul: they round differently in torch's vector loop and in its scalar
        # tail, which would make an element's result depend on where its shard ends.
        grad = grad * direction + weight * l2
        m = state[0] + (grad - state[0]) * (1 - beta1)
        v = state[1] * beta2 + grad * (1 - beta2) * grad
        state = [m, v, torch.maximum(state[2], v)] if self.amsgrad else [m, v]
        denominator = state[-1].sqrt() * (1 / math.sqrt(1 - beta2**step)) + eps
        return weight * (1 - lr * decay) - m / denominator * (lr / (1 - beta1**step)), state
