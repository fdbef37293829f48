from dataclasses import dataclass

import torch
from torch import Tensor

from shardq8.rules.adam import MOMENTS
from shardq8.rules.base import Floats, Group, Rule, Slot, State, floats, with_decay


@dataclass(frozen=True)
class Adamax(Rule):
    """Adamax. It stores the square of u, so that m's scale is a slot's root, as for Adam.

    g = grad + l2 w
    m = beta1 m + (1 - beta1) g
    u = max(beta2 u, |g| + eps)
    w = w - lr m / (1 - beta1^t) / u

    A stored u of at most eps never wins a later maximum. So where g is 0 the eps is not stored, and
    zero state stays zero, as a block's padding must.
    """

    slots = (MOMENTS[0], Slot("exp_inf_sq", signed=False))
    example = (0.8, 0.9, 1e-3, 0.1)

    def hyperparameters(self, group: Group) -> Floats:
        beta1, beta2 = map(float, group["betas"])
        return beta1, beta2, *floats(group, "eps", "weight_decay")

    def update(
        self, weight: Tensor, grad: Tensor, state: State, lr: float, hyper: Floats, step: int
    ) -> tuple[Tensor, State]:
        beta1, beta2, eps, l2 = hyper
        grad = with_decay(grad, weight, l2)
        m = state[0] + (grad - state[0]) * (1 - beta1)
        faded = state[1].sqrt() * beta2
        u = torch.maximum(faded, grad.abs() + eps)
        kept = u.where(grad != 0, faded)
        return weight - m / u * (lr / (1 - beta1**step)), [m, kept * kept]

    @property
    def torch_names(self) -> list[str]:
        return ["exp_avg", "exp_inf"]

    def to_torch(self, state: State) -> State:
        return [state[0], state[1].sqrt()]

    def from_torch(self, state: State) -> State:
        return [state[0], state[1] * state[1]]
