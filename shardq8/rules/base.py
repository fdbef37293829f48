from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor


class Slot(NamedTuple):
    """One number of state per weight."""

    name: str
    """torch.optim's name for it."""
    signed: bool
    relative_to: int | None = None
    """The second moment whose square root divides this slot in the update, if any."""


class Rule(ABC):
    """An element-wise update with declared state. Instances are hashable and hold no tensors."""

    @property
    @abstractmethod
    def native(self) -> str:
        """The C++ type in csrc/rules that does the same."""

    @property
    @abstractmethod
    def slots(self) -> tuple[Slot, ...]: ...

    @property
    @abstractmethod
    def witness(self) -> int:
        """The slot that overflows, or is NaN, whenever any is."""

    @abstractmethod
    def hyperparameters(self, group: Mapping[str, Any]) -> tuple[float, ...]:
        """What `update` and the C++ type need from a param group, besides the learning rate."""

    @abstractmethod
    def update(
        self,
        weight: Tensor,
        grad: Tensor,
        state: Sequence[Tensor],
        lr: float,
        hyperparameters: Sequence[float],
        step: int,
    ) -> tuple[Tensor, list[Tensor]]:
        """Returns the new weight and state. Steps count from 1."""
