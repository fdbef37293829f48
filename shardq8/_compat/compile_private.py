"""What torch.compile keeps private about the modules and the parameters that it has taken."""

import importlib
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from shardq8._compat.torch_private import needed_for

_CALL = "_compiled_call_impl"


def is_compiled(module: nn.Module) -> bool:
    """Whether it came from `torch.compile` or `compile()`, or has a compiled `forward`."""
    return vars(module).get(_CALL) is not None or (
        hasattr(module.forward, "_torchdynamo_orig_callable")
        and not getattr(module.forward, "_torchdynamo_disable", False)
    )


def was_traced(param: Tensor) -> bool:
    return "_dynamo_static_input_type" in vars(param)


def replace_call(module: nn.Module, stand_in: Callable[..., Any]) -> Any:
    """Has calls of the module go to `stand_in`, which copies and pickles leave out."""
    original, vars(module)[_CALL] = vars(module).get(_CALL), stand_in
    return original


def restore_call(module: nn.Module, stand_in: Callable[..., Any], original: Any) -> None:
    if vars(module).get(_CALL) is stand_in:
        vars(module)[_CALL] = original
        if original is None:
            del vars(module)[_CALL]


@needed_for("overlap_step")
def call(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Calls the module without repeating what a subclass's `__call__` has done."""
    return module._wrapped_call_impl(*args, **kwargs)


def call_before_compiling(callback: Callable[[Any], None]) -> None:
    """It can be repeated, and must be after `torch.compiler.reset()`."""
    handler = importlib.import_module("torch._dynamo").callback_handler
    if callback not in handler.start_callbacks:
        handler.register_start_callback(callback)
