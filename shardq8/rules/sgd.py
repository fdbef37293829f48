import math
from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from shardq8.rules.base import Floats, Group, Layerwise, Rule, Slot, State, floats, with_decay


@dataclass(frozen=True)
class Sgd(Rule):
    """SGD, which without momentum has no state.

    g = grad + l2 w
    b = momentum b + (1 - dampening) g, or g on the first step
    w = w - lr d, where d = b, or g + momentum b with `nesterov`
    """

    has_momentum: bool = True
    example: ClassVar[Floats] = (0.8, 0.3, 1.0, 0.1)

    @property
    def native(self) -> str:
        return f"{type(self).__name__}<{str(self.has_momentum).lower()}>"

    @property
    def slots(self) -> tuple[Slot, ...]:
        return (Slot("momentum_buffer", signed=True),) if self.has_momentum else ()

    def hyperparameters(self, group: Group) -> Floats:
        return floats(group, "momentum", "dampening", "nesterov", "weight_decay")

    def direction(
        self, weight: Tensor, grad: Tensor, state: State, hyper: Floats, step: int
    ) -> tuple[Tensor, State]:
        momentum, dampening, nesterov, l2 = hyper[-4:]
        grad = with_decay(grad, weight, l2)
        if not self.has_momentum:
            return grad, []
        buffer = state[0] * momentum + grad * (1 if step == 1 else 1 - dampening)
        return grad + buffer * momentum if nesterov else buffer, [buffer]

    def update(
        self, weight: Tensor, grad: Tensor, state: State, lr: float, hyper: Floats, step: int
    ) -> tuple[Tensor, State]:
        direction, state = self.direction(weight, grad, state, hyper, step)
        return weight - direction * lr, state


@dataclass(frozen=True)
class Lars(Sgd, Layerwise):
    """LARS in the form of You et al., arXiv 1904.00962, and of bitsandbytes: d is SGD's."""

    example = (0.7, math.inf, *Sgd.example)

    def hyperparameters(self, group: Group) -> Floats:
        return *self.trust_hyperparameters(group), *super().hyperparameters(group)
