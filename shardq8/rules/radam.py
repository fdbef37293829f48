import math
from dataclasses import dataclass

from torch import Tensor

from shardq8.rules.adam import MOMENTS, Adam, moments
from shardq8.rules.base import Floats, Group, Rule, State, with_decay


@dataclass(frozen=True)
class Radam(Rule):
    """RAdam (Liu et al., arXiv 1908.03265), with Adam's g, m, v and weight decay.

    n = 2 / (1 - beta2) - 1, and rho = n - 2 t beta2^t / (1 - beta2^t)
    r = sqrt((rho - 4) (rho - 2) n / ((n - 4) (n - 2) rho))
    d = m r sqrt(1 - beta2^t) / (sqrt(v) + eps), or m until rho is above 5
    w = (1 - lr decay) w - lr d / (1 - beta1^t)
    """

    slots = MOMENTS
    example = Adam.example

    def hyperparameters(self, group: Group) -> Floats:
        return Adam().hyperparameters(group)

    def update(
        self, weight: Tensor, grad: Tensor, state: State, lr: float, hyper: Floats, step: int
    ) -> tuple[Tensor, State]:
        beta1, beta2, eps, l2, decay = hyper
        m, v = moments(with_decay(grad, weight, l2), state, beta1, beta2)
        n, bias2 = 2 / (1 - beta2) - 1, 1 - beta2**step
        direction, size = m, lr / (1 - beta1**step)
        if (rho := n - 2 * step * beta2**step / bias2) > 5:
            direction = m / (v.sqrt() + eps)
            size *= math.sqrt((rho - 4) * (rho - 2) * n / ((n - 4) * (n - 2) * rho) * bias2)
        return weight * (1 - lr * decay) - direction * size, [m, v]
