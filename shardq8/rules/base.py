import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from torch import Tensor

Group = Mapping[str, Any]
Floats = tuple[float, ...]
State = Sequence[Tensor]


class Slot(NamedTuple):
    """One number of state per weight."""

    name: str
    signed: bool
    relative_to: int | None = None
    """The second moment whose square root is this slot's natural scale, if any."""
    bounded: bool = False
    """Whether the ratio to that root stays small, whatever the gradients."""


class Rule(ABC):
    """An element-wise update with declared state. Instances are hashable and hold no tensors.

    Updates use no lerp or addcmul. Those round differently in torch's vector loop and in its scalar
    tail, which would make an element's result depend on where its shard ends.
    """

    example: ClassVar[Floats]
    """Hyperparameters under which every term counts, for a kernel's self-check."""
    needs_matrices: ClassVar[bool] = False
    """Whether what `update` returns is only a direction, to be orthogonalised as a whole matrix."""

    @property
    def native(self) -> str:
        """The C++ type in csrc/rules that does the same."""
        return type(self).__name__

    @property
    def header(self) -> str:
        """The file in csrc/rules that holds that type. It is named like this one's module."""
        return f"rules/{type(self).__module__.rpartition('.')[2]}.h"

    @property
    @abstractmethod
    def slots(self) -> tuple[Slot, ...]: ...

    @abstractmethod
    def hyperparameters(self, group: Group) -> Floats:
        """Returns what `update` and the C++ type need from a param group, besides the lr."""

    @abstractmethod
    def update(
        self, weight: Tensor, grad: Tensor, state: State, lr: float, hyper: Floats, step: int
    ) -> tuple[Tensor, State]:
        """Returns the new weight and state. Steps count from 1."""

    @property
    def torch_names(self) -> list[str]:
        """torch has these names for the tensors that `to_torch` returns and `from_torch` takes."""
        return [slot.name for slot in self.slots]

    def torch_scalars(self, hyper: Floats, step: int) -> dict[str, float]:
        """Returns the numbers that torch's class stores, and this rule computes from the step."""
        return {}

    def to_torch(self, state: State) -> State:
        return state

    def from_torch(self, state: State) -> State:
        return state


class Layerwise(Rule):
    """w = w - lr trust d, where trust = coefficient |w| / |d| over the whole parameter.

    Trust is 1 where a norm is 0, and at most 1 with `trust_clip`. The caller of `update` has
    multiplied it into `lr`.
    """

    @abstractmethod
    def direction(
        self, weight: Tensor, grad: Tensor, state: State, hyper: Floats, step: int
    ) -> tuple[Tensor, State]:
        """Returns d and the new state."""

    def update(
        self, weight: Tensor, grad: Tensor, state: State, lr: float, hyper: Floats, step: int
    ) -> tuple[Tensor, State]:
        direction, state = self.direction(weight, grad, state, hyper, step)
        return weight - direction * lr, state

    def trust_hyperparameters(self, group: Group) -> Floats:
        """Returns the settings of the trust ratio, which lead the rule's hyperparameters."""
        return float(group["trust_coefficient"]), 1.0 if group["trust_clip"] else math.inf

    def trust_ratio(self, hyper: Floats, weight_norm: float, direction_norm: float) -> float:
        coefficient, ceiling = hyper[:2]
        if weight_norm == 0 or direction_norm == 0:
            return 1.0
        return min(coefficient * weight_norm / direction_norm, ceiling)


def floats(group: Group, *names: str) -> Floats:
    return tuple(float(group[name]) for name in names)


def with_decay(grad: Tensor, weight: Tensor, decay: float) -> Tensor:
    """Adds L2 weight decay. A decay of 0 adds nothing, even where a weight is infinite."""
    return grad + weight * decay if decay else grad
