from dataclasses import dataclass

from torch import Tensor

from shardq8.rules.base import Floats, Group, Rule, Slot, State, floats, with_decay


@dataclass(frozen=True)
class Adagrad(Rule):
    """Adagrad.

    g = grad + l2 w
    sum = sum + g^2, which starts from `initial`
    w = w - lr / (1 + (t - 1) lr_decay) g / (sqrt(sum) + eps)
    """

    slots = (Slot("sum", signed=False),)
    example = (0.3, 0.5, 1e-2, 0.1)

    def hyperparameters(self, group: Group) -> Floats:
        return floats(group, "lr_decay", "initial_accumulator_value", "eps", "weight_decay")

    def update(
        self, weight: Tensor, grad: Tensor, state: State, lr: float, hyper: Floats, step: int
    ) -> tuple[Tensor, State]:
        lr_decay, initial, eps, l2 = hyper
        grad = with_decay(grad, weight, l2)
        total = state[0] + (initial if step == 1 else 0) + grad * grad
        return weight - grad / (total.sqrt() + eps) * (lr / (1 + (step - 1) * lr_decay)), [total]
