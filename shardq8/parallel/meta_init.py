"""Gives a model that was built on the meta device its memory and first values, a part at a time."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from shardq8._compat import torch_private
from shardq8.parallel.broadcast import BROADCAST_BYTES, broadcast_tensors

NEEDS_STAGE_3 = (
    "This model is on the meta device. Build it on the CPU, give it memory with to_empty(), or use "
    "stage=3."
)

Initialiser = Callable[[], object]


def has_parameters(model: nn.Module) -> bool:
    return any(param.is_meta for param in model.parameters())


def _on_meta(module: nn.Module) -> list[Tensor]:
    own = (*module.parameters(recurse=False), *module.buffers(recurse=False))
    return [tensor for tensor in own if tensor.is_meta]


def initialisers(model: nn.Module) -> dict[nn.Module, list[Initialiser]]:
    """What fills each module that is on the meta device, in order. It changes nothing."""
    found: dict[nn.Module, list[Initialiser]] = {}

    def visit(name: str, module: nn.Module, inherited: Callable[..., object] | None) -> None:
        if not any(tensor.is_meta for tensor in (*module.parameters(), *module.buffers())):
            return
        # The convention of transformers, timm and nanoGPT, which apply it to every submodule.
        own = getattr(module, "_init_weights", None)
        if callable(own) and inspect.signature(own).parameters:
            inherited = own
        found[module] = list(_resets(module))
        if inherited:
            found[module].append(lambda: inherited(module))
        if _on_meta(module) and not found[module]:
            raise ValueError(
                f"{type(module).__name__} at {name or 'the top of the model'!r} has tensors on the "
                "meta device and no reset_parameters method to fill them. Give it one, or build "
                "the model on the CPU."
            )
        for child_name, child in module.named_children():
            visit(f"{name}.{child_name}".lstrip("."), child, inherited)

    visit("", model, None)
    return found


def _resets(module: nn.Module) -> Iterator[Initialiser]:
    # torch's attention has only the second.
    reset = getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)
    if callable(reset):
        yield reset


@torch.no_grad()
def materialise(
    modules: Iterable[nn.Module], ways: dict[nn.Module, list[Initialiser]], device: torch.device
) -> None:
    """Inner modules come first. Each tensor stays the same object, so tied weights stay tied."""
    modules = [module for module in modules if module in ways]
    named = ((m, *each) for m in modules for each in m.named_buffers(recurse=False))
    buffers = [(module, name, buffer) for module, name, buffer in named if buffer.is_meta]
    for tensor in {tensor for module in modules for tensor in _on_meta(module)}:
        # A weight that no initialiser fills then shows in the first loss.
        fill = torch.nan if tensor.is_floating_point() else 0
        real = torch.full(tensor.shape, fill, dtype=tensor.dtype, device=device)
        if isinstance(tensor, nn.Parameter):
            real = nn.Parameter(real, tensor.requires_grad)
        vars(real).update(vars(tensor))
        torch.utils.swap_tensors(tensor, real)
    versions = [torch_private.version(buffer) for *_, buffer in buffers]
    for module in modules:
        for initialise in ways.pop(module):
            initialise()
    for (module, name, buffer), version in zip(buffers, versions, strict=True):
        is_untouched = getattr(module, name) is buffer and torch_private.version(buffer) == version
        # A write through `.data` leaves the version as it was.
        if is_untouched and _is_blank(buffer):
            raise ValueError(
                f"Nothing fills the buffer {name!r} of {type(module).__name__}, which was built on "
                "the meta device. Set it in that module's reset_parameters method, or build it "
                "with device='cpu'."
            )


def _is_blank(buffer: Tensor) -> bool:
    values = buffer.isnan() if buffer.is_floating_point() else buffer == 0
    return buffer.numel() > 0 and bool(values.all())


class FirstValues:
    """Fills the tensors of a model that are on the meta device. Making it changes nothing."""

    def __init__(self, model: nn.Module) -> None:
        self._initialisers = initialisers(model)

    def fill(self, modules: Iterable[nn.Module], device: torch.device) -> None:
        materialise(modules, self._initialisers, device)

    def finish(self) -> None:
        assert not self._initialisers, "every module has been filled"

    def fill_all(self, device: torch.device) -> None:
        self.fill(reversed(list(self._initialisers)), device)


def own_rows(wholes: Sequence[Tensor], split: Any) -> dict[Tensor, Tensor]:
    """Returns this rank's rows of rank 0's values, padded and on the device."""
    broadcast_tensors(wholes, split.world, BROADCAST_BYTES)
    return {
        p: split.padded(split.own_rows(p.detach()), p.shape, split.device, True) for p in wholes
    }
