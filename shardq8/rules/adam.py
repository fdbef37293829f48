import math
from dataclasses import dataclass

import torch
from torch import Tensor

from shardq8.rules.base import Floats, Group, Layerwise, Rule, Slot, State, with_decay

MOMENTS = (
    Slot("exp_avg", signed=True, relative_to=1, bounded=True),
    Slot("exp_avg_sq", signed=False),
)


def moments(grad: Tensor, state: State, beta1: float, beta2: float) -> list[Tensor]:
    return [
        state[0] + (grad - state[0]) * (1 - beta1),
        state[1] * beta2 + grad * (1 - beta2) * grad,
    ]


def denominator(v: Tensor, beta2: float, eps: float, step: int) -> Tensor:
    return v.sqrt() * (1 / math.sqrt(1 - beta2**step)) + eps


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
    example = (0.8, 0.9, 1e-3, 0.1, 0.2)

    @property
    def native(self) -> str:
        return f"Adam<{str(self.amsgrad).lower()}>"

    @property
    def slots(self) -> tuple[Slot, ...]:
        return (*MOMENTS, Slot("max_exp_avg_sq", signed=False)) if self.amsgrad else MOMENTS

    def hyperparameters(self, group: Group) -> Floats:
        beta1, beta2 = map(float, group["betas"])
        weight_decay = float(group["weight_decay"])
        l2, decay = (0.0, weight_decay) if group["decoupled_weight_decay"] else (weight_decay, 0.0)
        return beta1, beta2, float(group["eps"]), l2, decay

    def update(
        self, weight: Tensor, grad: Tensor, state: State, lr: float, hyper: Floats, step: int
    ) -> tuple[Tensor, State]:
        beta1, beta2, eps, l2, decay = hyper
        m, v = moments(with_decay(grad, weight, l2), state, beta1, beta2)
        state = [m, v, torch.maximum(state[2], v)] if self.amsgrad else [m, v]
        ratio = m / denominator(state[-1], beta2, eps, step)
        return weight * (1 - lr * decay) - ratio * (lr / (1 - beta1**step)), state

    def cautious_update(
        self,
        weight: Tensor,
        grad: Tensor,
        state: State,
        lr: float,
        hyper: Floats,
        step: int,
        slack: Tensor,
    ) -> tuple[Tensor, State]:
        """Updates from moments that rounding may have made up to `slack` times too small.

        Such moments make a new gradient look larger than it is. So m is cut back, until the update
        exceeds Adam's usual ones only as far as it would with the larger moments.
        """
        beta1, beta2, eps, l2, decay = hyper
        grad, bias = with_decay(grad, weight, l2), 1 - beta1**step
        m, v = moments(grad, state, beta1, beta2)
        larger = moments(grad, [state[0] * slack, state[1] * slack * slack], beta1, beta2)
        cautious = larger[0] / denominator(larger[1], beta2, eps, step)
        # A steady gradient gives updates of 1, and noise seldom gives four standard deviations.
        usual = max(1, 4 * math.sqrt((1 - beta1) / (1 + beta1))) * bias
        divisor = denominator(v, beta2, eps, step)
        limit = divisor * cautious.abs().clamp(min=usual)
        m = torch.where(m.abs() > limit, limit.copysign(m), m)
        return weight * (1 - lr * decay) - m / divisor * (lr / bias), [m, v]


@dataclass(frozen=True)
class Lamb(Layerwise):
    """LAMB (You et al., arXiv 1904.00962), with Adam's m and v.

    d = m / (1 - beta1^t) / (sqrt(v / (1 - beta2^t)) + eps) + decay w
    """

    slots = MOMENTS
    example = (0.7, math.inf, 0.8, 0.9, 1e-3, 0.0, 0.2)

    def hyperparameters(self, group: Group) -> Floats:
        adam = Adam().hyperparameters({**group, "decoupled_weight_decay": True})
        return *self.trust_hyperparameters(group), *adam

    def direction(
        self, weight: Tensor, grad: Tensor, state: State, hyper: Floats, step: int
    ) -> tuple[Tensor, State]:
        beta1, beta2, eps, _, decay = hyper[2:]
        m, v = moments(grad, state, beta1, beta2)
        ratio = m / denominator(v, beta2, eps, step)
        return with_decay(ratio * (1 / (1 - beta1**step)), weight, decay), [m, v]
