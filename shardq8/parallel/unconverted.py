"""Optimizers that we cannot quantize. They run their own code, and get DDP's result."""

import warnings
from collections.abc import Container

from torch import Tensor, nn
from torch.optim import Optimizer

from shardq8._text import format_bytes, printable
from shardq8.errors import NoCounterpartError
from shardq8.kernels.interface import NATIVE_DTYPES, is_plain
from shardq8.optim import counterparts
from shardq8.optim.optimizer import Optimizer8bit
from shardq8.optim.placement.dtensor import is_stage_3
from shardq8.optim.wrapping import with_inner
from shardq8.parallel.sparse import sparse_parameters


def params_of(optimizer: Optimizer) -> list[Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]


def reason(
    optimizer: Optimizer, module: nn.Module, members: Container[Tensor] | None
) -> str | None:
    """Says why it stays as it is, if it does. `members` are the parameters that ranks share."""
    if isinstance(optimizer, Optimizer8bit):
        return None
    try:
        counterparts.counterpart(optimizer)
    except NoCounterpartError as error:
        return str(error)
    if any(group.get("differentiable") for group in optimizer.param_groups):
        return "differentiable=True cannot work with quantized state."
    names: dict[Tensor, str] = {param: name for name, param in module.named_parameters()}
    sparse = set(sparse_parameters(module))
    for param in params_of(optimizer):
        label = f"Parameter {names.get(param)!r}"
        if members is not None and param not in members:
            return (
                f"Its parameter of shape {list(param.shape)} is not among those that the model "
                "synchronises, so it will differ from rank to rank."
            )
        if param.requires_grad and param in sparse:
            return f"{label} has sparse gradients."
        if param.requires_grad and param.dtype not in NATIVE_DTYPES:
            return f"{label} is {param.dtype}."
        gets_memory = nn.parameter.is_lazy(param) or param.is_meta
        if param.requires_grad and not (is_plain(param) or gets_memory or is_stage_3(param)):
            return f"{label} is a {type(param).__name__} with layout {param.layout}."
    return None


def warn(optimizer: Optimizer, why: str, sharded: str) -> None:
    count = sum(param.numel() for param in params_of(optimizer) if param.requires_grad)
    lines = [
        f"shardq8 leaves the optimizer {type(optimizer).__name__} as it is. {why}",
        f"It runs as under DDP, and {sharded}: each fp32 value that it keeps per weight takes "
        f"{format_bytes(4 * count)} for its {count:,} weights.",
    ]
    nearest = next(filter(None, map(counterparts.nearest, with_inner(optimizer))), None)
    if nearest and nearest is not type(optimizer):
        lines.append(f"Our nearest equivalent is shardq8.{nearest.__name__}.")
    warnings.warn(printable(" ".join(lines)), stacklevel=1)
