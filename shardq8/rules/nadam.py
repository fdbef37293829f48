from dataclasses import dataclass

from torch import Tensor

from shardq8.rules.adam import MOMENTS, Adam, denominator, moments
from shardq8.rules.base import Floats, Group, Rule, State, with_decay

_NEGLIGIBLE = 2.0**-40


def _momentum(hyper: Floats, step: int) -> float:
    return hyper[0] * (1 - 0.5 * 0.96 ** (step * hyper[5]))


def _product(hyper: Floats, step: int) -> float:
    """Multiplies the momenta of all steps. Each about halves it, so a few dozen settle it."""
    product = 1.0
    for earlier in range(1, step + 1):
        if (product := product * _momentum(hyper, earlier)) < _NEGLIGIBLE:
            return 0.0
    return product


@dataclass(frozen=True)
class Nadam(Rule):
    """NAdam, with Adam's g, m, v and weight decay.

    mu(t) = beta1 (1 - 0.96^(t momentum_decay) / 2), and P(t) = mu(1) ... mu(t)
    d = g (1 - mu(t)) / (1 - P(t)) + m mu(t + 1) / (1 - P(t + 1))
    w = (1 - lr decay) w - lr d / (sqrt(v / (1 - beta2^t)) + eps)

    torch keeps P as state. Here it follows from the step count and the present hyperparameters.
    """

    slots = MOMENTS
    example = (*Adam.example, 0.3)

    def hyperparameters(self, group: Group) -> Floats:
        return *Adam().hyperparameters(group), float(group["momentum_decay"])

    def update(
        self, weight: Tensor, grad: Tensor, state: State, lr: float, hyper: Floats, step: int
    ) -> tuple[Tensor, State]:
        beta1, beta2, eps, l2, decay, _ = hyper
        grad = with_decay(grad, weight, l2)
        m, v = moments(grad, state, beta1, beta2)
        product, following = _product(hyper, step), _momentum(hyper, step + 1)
        of_grad = (1 - _momentum(hyper, step)) / (1 - product)
        blend = grad * of_grad + m * (following / (1 - product * following))
        return weight * (1 - lr * decay) - blend / denominator(v, beta2, eps, step) * lr, [m, v]

    def torch_scalars(self, hyper: Floats, step: int) -> dict[str, float]:
        return {"mu_product": _product(hyper, step)}
