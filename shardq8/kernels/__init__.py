"""Chooses, builds and checks the kernel for a device."""

import functools
import warnings
from typing import Any

import torch

from shardq8.codecs import FP32
from shardq8.kernels import cpu, cuda, reference, selfcheck
from shardq8.kernels.interface import BackendError, Converter, Kernel, Variant

BACKENDS = ("auto", "cpu", "cuda", "reference")
FUSED = {"cpu": cpu, "cuda": cuda}

_warned_about: set[str] = set()


def require_known(backend: object) -> None:
    if backend not in BACKENDS:
        choices = ", ".join(map(repr, BACKENDS))
        raise ValueError(f"Unknown backend {backend!r}. Choose one of {choices}.")


def fused_kernel(wanted: Variant | Converter, device: torch.device) -> Any:
    """Builds a kernel and checks it against the reference. Raises BackendError with the cause."""
    if device.type not in FUSED:
        raise BackendError(f"there is no fused kernel for {device.type} devices")
    if isinstance(wanted, Converter):
        convert = FUSED[device.type].load_converter(wanted, device)
        wanted.check(convert, device)
        return convert
    if not wanted.rule.slots:
        wanted = wanted._replace(codec=FP32)  # there is nothing to encode
    kernel = FUSED[device.type].load(wanted, device)
    selfcheck.check(kernel, wanted, device)
    return kernel


@functools.cache
def kernel_for(backend: str, wanted: Variant | Converter, device: torch.device) -> Any:
    """Returns the `Kernel` of a variant, or the function that makes a converter's calls.

    With "auto", the reference takes the place of a fused kernel that is not available.
    """
    require_known(backend)
    if backend not in ("auto", "reference", device.type):
        raise BackendError(f"backend={backend!r} cannot step a parameter on {device}. Use 'auto'.")
    try:
        if backend != "reference":
            return fused_kernel(wanted, device)
    except BackendError as error:
        if backend != "auto":
            raise BackendError(f"backend={backend!r} is not available: {error}") from error
        if device.type not in _warned_about:
            warnings.warn(
                f"shardq8 falls back to the reference back end on {device.type}, which is much "
                f"slower, because {error}",
                RuntimeWarning,
                stacklevel=1,
            )
            _warned_about.add(device.type)
    return wanted.reference if isinstance(wanted, Converter) else reference.load(wanted)


def name_for(backend: str, variant: Variant, device: torch.device) -> str:
    """Returns the name of the back end that will step this variant, and so builds its kernel."""
    try:
        kernel: Kernel = kernel_for(backend, variant, device)
    except BackendError:  # the step will say why
        return f"{backend} (not available)"
    return kernel.back_end
