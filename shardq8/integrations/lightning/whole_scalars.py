"""At stage 3, gives hooks and `self.log` the numbers that they would get under DDP.

The norm or the mean of a DTensor is another DTensor, whose `item()` covers this rank's shard alone.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch.overrides import TorchFunctionMode

from shardq8.integrations.lightning import private
from shardq8.integrations.lightning.overrides import overridden
from shardq8.placement import dtensor


class _WholeScalars(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        is_scalar = dtensor.is_stage_3(result) and not result.dim()
        # Scalars that pass through stay partial, so that clipping takes one collective in all.
        is_new = is_scalar and any(dtensor.is_stage_3(each) and each.dim() for each in args)
        return result.full_tensor() if is_new else result


def _reducing_fully(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with _WholeScalars():
        return method(*args, **kwargs)


def _log(original: Callable[..., None], name: str, value: Any, *args: Any, **kwargs: Any) -> None:
    original(name, dtensor.whole(value), *args, **kwargs)


def provide(trainer: Any) -> ExitStack:
    """Until the result is closed."""
    stack = ExitStack()
    for name in private.CALLERS_OF_GRADIENT_HOOKS:
        stack.enter_context(overridden(trainer.precision_plugin, name, _reducing_fully))
    for owner in (trainer.lightning_module, *trainer.callbacks):
        stack.enter_context(overridden(owner, "log", _log))
    return stack
