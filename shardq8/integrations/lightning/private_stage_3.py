"""The private names of Lightning that only stage 3 needs."""

import sys
from typing import Any

from torch import nn

from shardq8._compat.library import Library

_lightning = Library("lightning", "pytorch_lightning")


def averagers(trainer: Any, kind: str) -> list[Any]:
    """Returns the callbacks of a class, under either of Lightning's import names."""
    loaded = map(sys.modules.get, ("lightning.pytorch.callbacks", "pytorch_lightning.callbacks"))
    classes = tuple(getattr(package, kind) for package in loaded if package)
    return [callback for callback in trainer.callbacks if isinstance(callback, classes)]


@_lightning.needed_for("weight averaging at stage 3")
def average_in(callback: Any) -> nn.Module | None:
    """Returns the callback's copy of the model, which it makes only for `fit`."""
    return callback._average_model
