import math
from dataclasses import dataclass

import torch
from torch import Tensor

from shardq8.rules.base import Floats, Group, Rule, Slot, State


@dataclass(frozen=True)
class Lion(Rule):
    """Lion (Chen et al., arXiv 2302.06675).

    w = (1 - lr decay) w - lr sign(beta1 m + (1 - beta1) g)
    m = beta2 m + (1 - beta2) g
    """

    slots = (Slot("exp_avg", signed=True),)
    # With round betas, 16-bit gradients would cancel exactly, and rounding would choose the sign.
    example = (math.pi / 4, math.e / 3, 0.2)

    def hyperparameters(self, group: Group) -> Floats:
        beta1, beta2 = map(float, group["betas"])
        return beta1, beta2, float(group["weight_decay"])

    def update(
        self, weight: Tensor, grad: Tensor, state: State, lr: float, hyper: Floats, step: int
    ) -> tuple[Tensor, State]:
        beta1, beta2, decay = hyper
        (m,) = state
        blend = m + (grad - m) * (1 - beta1)
        sign = torch.where(blend.isnan(), blend, blend.sign())  # a fault must show
        return weight * (1 - lr * decay) - sign * lr, [m + (grad - m) * (1 - beta2)]
