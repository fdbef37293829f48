import math
from dataclasses import dataclass

from torch import Tensor

from shardq8.rules.adam import MOMENTS, denominator, moments
from shardq8.rules.base import Floats, Group, Rule, Slot, State, floats


@dataclass(frozen=True)
class Ademamix(Rule):
    """AdEMAMix (Pagliardini et al., arXiv 2409.03137), with Adam's m and v.

    slow = beta3 slow + (1 - beta3) g
    w = (1 - lr decay) w - lr (m / (1 - beta1^t) + alpha slow) / (sqrt(v / (1 - beta2^t)) + eps)

    alpha grows linearly over `t_alpha` steps, and beta3's half-life over `t_beta3`, from beta1's.
    """

    # The slow average outlives v, so its ratio has no bound.
    slots = (*MOMENTS, Slot("exp_avg_slow", signed=True, relative_to=1))
    example = (0.8, 0.9, 1e-3, 0.0, 0.2, 0.95, 3.0, 2.5, 2.5)

    def hyperparameters(self, group: Group) -> Floats:
        beta1, beta2, beta3 = map(float, group["betas"])
        eps, decay, alpha = floats(group, "eps", "weight_decay", "alpha")
        t_alpha, t_beta3 = (float(group[name] or 0) for name in ("t_alpha", "t_beta3"))
        if t_beta3 and not (beta1 > 0 and beta3 > 0):
            raise ValueError("With t_beta3, the first and third betas must be above 0.")
        # Adam's come first, with no L2 term.
        return beta1, beta2, eps, 0.0, decay, beta3, alpha, t_alpha, t_beta3

    def update(
        self, weight: Tensor, grad: Tensor, state: State, lr: float, hyper: Floats, step: int
    ) -> tuple[Tensor, State]:
        beta1, beta2, eps, _, decay, beta3, alpha, t_alpha, t_beta3 = hyper
        if step < t_alpha:
            alpha *= step / t_alpha
        if step < t_beta3:
            part = step / t_beta3
            beta3 = min(
                math.exp(1 / ((1 - part) / math.log(beta1) + part / math.log(beta3))), beta3
            )
        m, v = moments(grad, state, beta1, beta2)
        slow = state[2] + (grad - state[2]) * (1 - beta3)
        ratio = (m * (1 / (1 - beta1**step)) + slow * alpha) / denominator(v, beta2, eps, step)
        return weight * (1 - lr * decay) - ratio * lr, [m, v, slow]
