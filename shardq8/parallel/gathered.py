"""`gathered`, which gives a module ordinary whole weights at any stage."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

from torch import Tensor, nn

from shardq8._compat import torch_private
from shardq8.comm.group import Group
from shardq8.optim.placement import dtensor
from shardq8.parallel.broadcast import BROADCAST_BYTES, broadcast_tensors
from shardq8.parallel.engine import engines_with
from shardq8.parallel.wrappers import unwrapped

_Module = TypeVar("_Module", bound=nn.Module)
_WAY_OUT = "Put `if rank == 0:` inside the `with` block, and not around it."
_WAY_OUT_AT_END = "Inside the block, call `shardq8.save` on every rank, or `torch.save` on one."


@contextmanager
def gathered(module: _Module) -> Iterator[_Module]:
    """Gives a model, or any part of one, ordinary whole weights. Enter it on every rank.

    Inside, any rank may use the module by itself: to save, copy, evaluate or change it. When the
    block ends without an exception, every rank keeps the weights that rank 0 then has.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"gathered takes a torch.nn.Module, not a {type(module).__name__}.")
    inner = unwrapped(module)
    engines = [
        each for each in engines_with(inner.modules()) if each.group.size > 1 or each.shards_weights
    ]
    sharded = next(filter(dtensor.is_stage_3, inner.parameters()), None)
    if engines:
        group = engines[0].group
    elif sharded is not None:  # a deep copy
        from shardq8.parallel.fsdp.rows import RowSplit

        group = RowSplit.of(sharded).world
    else:
        yield module
        return
    if sharded is not None and group.size > 1:
        from shardq8.parallel.fsdp.itinerary import require_connection

        require_connection()
    paths = [path for each in engines for path, its in each.module.named_modules() if its is inner]
    place = "".join(f" at {path}" for path in paths[:1] if path)
    names = group.meet("shardq8.gathered", _outline(inner) + place, _WAY_OUT)
    if len(set(names)) > 1:
        raise ValueError(
            f"The ranks gave shardq8.gathered different modules: {sorted(set(names))}."
        )
    at_stage_3: list[Any] = [engine for engine in engines if engine.shards_weights]
    with ExitStack() as stack:
        loan = None
        if at_stage_3 or sharded is not None:
            from shardq8.parallel.fsdp import lending

            for engine in at_stage_3:
                stack.enter_context(engine.without_hooks(inner))
            stack.callback((loan := lending.Loan(inner)).give_back, keeps_changes=False)
            loan.lend()
        buffers = {name: _mark(buffer) for name, buffer in inner.named_buffers()}
        yield module
        ignored = {
            name for each in engines for name in torch_private.names_ignored_by_ddp(each.module)
        }
        _follow_rank_zero(inner, buffers, ignored, group)
        if loan is not None:
            for weight in loan.give_back(keeps_changes=True):
                owner = next(each for each in at_stage_3 if each.has_replaced(weight.param))
                owner.resized.append(weight)


def _outline(module: nn.Module) -> str:
    params = list(module.parameters())
    return f"a {type(module).__name__} of {sum(param.numel() for param in params)} weights"


def _mark(buffer: Tensor) -> tuple[int, int]:
    return id(buffer), 0 if buffer.is_inference() else torch_private.version(buffer)


def _follow_rank_zero(
    module: nn.Module, marks: dict[str, tuple[int, int]], ignored: set[str], group: Group
) -> None:
    """Buffers may differ on purpose, so only those that rank 0 alone has changed follow it."""
    buffers = dict(module.named_buffers())
    changed = [name for name, buffer in buffers.items() if marks.get(name) != _mark(buffer)]
    params = [param for name, param in module.named_parameters() if name not in ignored]
    kinds = sorted({str(param.dtype) for param in params})
    note = json.dumps([f"{_outline(module)} in {' and '.join(kinds)}", changed])
    texts = group.meet("The end of shardq8.gathered", note, _WAY_OUT_AT_END)
    notes = [json.loads(text) for text in texts]
    if len(outlines := sorted({outline for outline, _ in notes})) > 1:
        raise RuntimeError(
            f"Inside shardq8.gathered the ranks' modules came to differ: {outlines}. Resize, "
            "cast or merge layers on every rank, or do that to a deepcopy."
        )
    elsewhere = {name for _, names in notes[1:] for name in names}
    alone = [buffers[name] for name in notes[0][1] if name not in elsewhere and name in buffers]
    for tensor in (*params, *alone):  # one at a time, since a rank may have moved them to its host
        broadcast_tensors([tensor], group, BROADCAST_BYTES)
