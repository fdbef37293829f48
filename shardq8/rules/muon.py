from dataclasses import dataclass

from torch import Tensor

from shardq8.rules.base import Floats, Group, Rule, Slot, State, floats


@dataclass(frozen=True)
class Muon(Rule):
    """The part of Muon that has state. shardq8/optim/update/matrix.py does the rest.

    b = momentum b + (1 - momentum) g
    d = momentum b + (1 - momentum) g with `nesterov`, and otherwise b

    Its "weight" is a buffer, which it overwrites with d.
    """

    slots = (Slot("momentum_buffer", signed=True),)
    example = (0.7390851, 1.0)  # with a round one, 16-bit gradients would land on ties
    needs_matrices = True

    def hyperparameters(self, group: Group) -> Floats:
        return floats(group, "momentum", "nesterov")

    def update(
        self, weight: Tensor, grad: Tensor, state: State, lr: float, hyper: Floats, step: int
    ) -> tuple[Tensor, State]:
        momentum, nesterov = hyper
        buffer = state[0] + (grad - state[0]) * (1 - momentum)
        return buffer + (buffer - grad) * (momentum - 1) if nesterov else buffer, [buffer]


@dataclass(frozen=True)
class MuonWeights(Rule):
    """The last part of Muon's step, whose "gradient" is the orthogonalised direction.

    w = (1 - lr decay) w - lr lr_factor d
    """

    slots = ()
    example = (0.1, 1.5)

    def hyperparameters(self, group: Group) -> Floats:
        return floats(group, "weight_decay", "lr_factor")

    def update(
        self, weight: Tensor, grad: Tensor, state: State, lr: float, hyper: Floats, step: int
    ) -> tuple[Tensor, State]:
        decay, lr_factor = hyper
        return weight * (1 - lr * decay) - grad * (lr * lr_factor), []
