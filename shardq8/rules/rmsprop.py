from dataclasses import dataclass

from torch import Tensor

from shardq8.rules.base import Floats, Group, Rule, Slot, State, floats, with_decay


@dataclass(frozen=True)
class Rmsprop(Rule):
    """RMSprop.

    g = grad + l2 w
    v = alpha v + (1 - alpha) g^2
    b = momentum b + g / (sqrt(v) + eps)
    w = w - lr b

    With `centered`, v is the variance around the average of g. torch subtracts two averages to
    get it, which rounding can make negative. We average it directly, to the same value.
    """

    has_momentum: bool = False
    centered: bool = False
    example = (0.8, 1e-2, 0.7, 0.1)

    @property
    def native(self) -> str:
        return f"Rmsprop<{self.has_momentum + 2 * self.centered}>"

    @property
    def slots(self) -> tuple[Slot, ...]:
        return (
            Slot("variance" if self.centered else "square_avg", signed=False),
            *[Slot("grad_avg", signed=True, relative_to=0)] * self.centered,
            *[Slot("momentum_buffer", signed=True)] * self.has_momentum,
        )

    def hyperparameters(self, group: Group) -> Floats:
        return floats(group, "alpha", "eps", "momentum", "weight_decay")

    def update(
        self, weight: Tensor, grad: Tensor, state: State, lr: float, hyper: Floats, step: int
    ) -> tuple[Tensor, State]:
        alpha, eps, momentum, l2 = hyper
        state = list(state)
        grad = deviation = with_decay(grad, weight, l2)
        if self.centered:
            deviation = grad - state[1]
            state[1] = state[1] + deviation * (1 - alpha)
        gain = (1 - alpha) * (alpha if self.centered else 1)
        state[0] = state[0] * alpha + deviation * gain * deviation
        direction = grad / (state[0].sqrt() + eps)
        if self.has_momentum:
            direction = state[-1] = state[-1] * momentum + direction
        return weight - direction * lr, state

    @property
    def torch_names(self) -> list[str]:
        return ["square_avg", *super().torch_names[1:]]

    def to_torch(self, state: State) -> State:
        return [state[0] + state[1] * state[1], *state[1:]] if self.centered else state

    def from_torch(self, state: State) -> State:
        if not self.centered:
            return state
        return [(state[0] - state[1] * state[1]).clamp(min=0), *state[1:]]
