"""Puts a checkpoint into live models and optimizers: all of it on every rank, or none."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from shardq8 import _interrupts
from shardq8._compat import module_private, torch_private
from shardq8.checkpoint import row_weights, weight_names
from shardq8.checkpoint.format import lines, safetensors, sealed
from shardq8.checkpoint.undo import AttributesUndo, Undo, is_writable, undoing
from shardq8.comm.group import Group
from shardq8.errors import CheckpointError
from shardq8.optim.optimizer import Optimizer8bit
from shardq8.optim.placement import dtensor
from shardq8.optim.state import schema
from shardq8.optim.state_dict import loading
from shardq8.optim.wrapping import with_inner

# Ours come first. The others are what plain training loops tend to use.
WEIGHT_KEYS = ("state_dict", "model", "model_state_dict")
OPTIMIZER_KEYS = ("optimizer_states", "optimizer", "optimizer_state_dict")


def _matched(module: nn.Module, weights: object) -> tuple[Mapping[str, Any], bool]:
    """The weights under the module's own names, and whether loading them is sure to succeed."""
    if not isinstance(weights, Mapping):
        raise CheckpointError("it holds no model's state dict")
    if any(param.is_meta for param in module.parameters()):  # torch would only warn
        raise CheckpointError(
            "it cannot be loaded into a model on the meta device. First build the model on the "
            "CPU, give it memory with to_empty(), or shard it at stage 3"
        )
    live = module.state_dict()
    weights = weight_names.renamed(weights, live)
    for name, saved in weights.items():
        is_cut = name in live and dtensor.is_stage_3(live[name])
        if is_cut and isinstance(saved, Tensor) and not _is_ordinary(saved):
            raise CheckpointError(
                f"its weight {name!r} is not an ordinary dense tensor, so it cannot be divided "
                "among the ranks. Save it as one, as with to_dense()"
            )
    weights = row_weights.own_parts(live, weights)
    return weights, _fits(live, weights) and not _has_own_loading_code(module)


def _fits(live: Mapping[str, Any], weights: Mapping[str, Any]) -> bool:
    """Whether every copy will succeed. If not, the module's own hooks may yet make them fit."""
    return live.keys() == weights.keys() and all(_takes(live[n], weights[n]) for n in live)


def _takes(ours: object, saved: object) -> bool:
    if isinstance(saved, row_weights.Rows):
        return _is_ordinary(saved.values)
    return (
        isinstance(ours, Tensor)
        and isinstance(saved, Tensor)
        and _is_ordinary(ours)
        and _is_ordinary(saved)
        and is_writable(ours)
        and ours.shape == saved.shape
    )


def _is_ordinary(tensor: Tensor) -> bool:
    return (
        type(tensor) in (Tensor, nn.Parameter)
        and tensor.layout == torch.strided
        and not (tensor.is_meta or tensor.is_nested)
        and (tensor.dtype in safetensors.DTYPE_NAMES or tensor.dtype == torch.complex128)
    )


def _has_own_loading_code(model: nn.Module) -> bool:
    """Code that is not torch's may refuse the weights after some have been copied."""
    return any(
        not str(getattr(code, "__module__", "")).startswith(("torch.", "shardq8."))
        for module in model.modules()
        for code in module_private.loading_code(module)
    )


def load_weights(module: nn.Module, weights: Any, strict: bool) -> None:
    if any(isinstance(each, row_weights.Rows) for each in weights.values()):
        weights = row_weights.put_in(module.state_dict(), weights)
    try:
        module.load_state_dict(weights, strict=strict)
    except RuntimeError as error:
        cause = " ".join(str(error).split())
        raise CheckpointError(f"its weights do not fit this model. {cause}") from None


def pair_optimizers(optimizers: Sequence[Any], states: Any) -> list[tuple[Any, Any]]:
    if optimizers and not states:
        raise CheckpointError("it holds no optimizer state, only weights")
    if optimizers and len(states) != len(optimizers):
        raise CheckpointError(
            f"it holds the state of {len(states)} optimizers, and there are {len(optimizers)}"
        )
    return list(zip(optimizers, states or (), strict=False))


def _after_hooks(optimizer: Optimizer8bit, state: Any) -> Any:
    """Apart from the staging, which may run twice."""
    for hook in torch_private.hooks(optimizer, "load_state_dict_pre"):
        if isinstance(state, Mapping):  # staging refuses anything else
            state = dict(state)
            state = hook(optimizer, state) or state
    return state


def _load_unconverted(optimizer: Any, state: Any) -> None:
    name = type(optimizer).__name__
    holds_ours = any(isinstance(each, Optimizer8bit) for each in with_inner(optimizer))
    if isinstance(state, Mapping) and schema.HEADER in state and not holds_ours:
        raise CheckpointError(
            f"it holds 8-bit state, and {name} is not a shardq8 optimizer. Call shardq8.convert or "
            "shardq8.shard first, or export the state with `shardq8 convert --to torch`"
        )
    try:
        optimizer.load_state_dict(state)
    except CheckpointError:
        raise
    except (KeyError, TypeError, ValueError) as error:
        raise CheckpointError(
            f"its optimizer state does not fit this {name} ({error!r})"
        ) from error


def restore(
    source: object,
    group: Group,
    models: Sequence[tuple[nn.Module, Any]] = (),
    optimizers: Sequence[tuple[Any, Any]] = (),
    strict: bool = True,
    copies: Sequence[Undo] = (),
) -> None:
    """A collective. `copies` are those of the models, if the caller has taken them already."""
    with restoring(source, group, models, optimizers, strict, copies):
        pass


@contextmanager
def restoring(
    source: object,
    group: Group,
    models: Sequence[tuple[nn.Module, Any]] = (),
    optimizers: Sequence[tuple[Any, Any]] = (),
    strict: bool = True,
    copies: Sequence[Undo] = (),
) -> Iterator[None]:
    """As `restore`, but the block loads other things, and nothing changes if that fails."""
    unconverted = [
        (optimizer, copy.deepcopy(lines.materialise(state)))
        for optimizer, state in optimizers
        if not isinstance(optimizer, Optimizer8bit)
    ]
    optimizers = [pair for pair in optimizers if isinstance(pair[0], Optimizer8bit)]
    with group.together(), sealed.blaming(source):
        states = [_after_hooks(optimizer, state) for optimizer, state in optimizers]

    def stage() -> tuple[list[loading.Staged], list[tuple[nn.Module, Any, bool]]]:
        with sealed.blaming(source):
            staged = [loading.stage(o, s) for (o, _), s in zip(optimizers, states, strict=True)]
            return staged, [(module, *_matched(module, weights)) for module, weights in models]

    staged, matched = lines.with_state_at_hand([states, list(models)], group, stage)
    undos: list[Undo | AttributesUndo] = []
    # A copy is the price of trying what may not fit, so the usual load makes none.
    doubtful = not all(fits for *_, fits in matched)
    with undoing(undos):
        with group.together(), sealed.blaming(source):
            if doubtful:
                undos += copies or [Undo(module) for module, _ in models]
                for module, weights, _ in matched:
                    load_weights(module, weights, strict)
            for optimizer, state in unconverted:  # there is no trying these out first
                undos.append(AttributesUndo(*with_inner(optimizer)))
                _load_unconverted(optimizer, state)
        yield
    with _interrupts.deferred():
        for module, weights, _ in () if doubtful else matched:
            load_weights(module, weights, strict)
        for each in staged:
            each.commit(quiet=group.rank != 0)
    for each in staged:
        each.announce()
