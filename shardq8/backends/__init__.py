"""Chooses, builds and checks the kernel for a device."""

import functools
import warnings

import torch

from shardq8.backends import cpu, cuda, reference, selfcheck
from shardq8.backends.work import BackendError, Kernel, Variant

BACKENDS = ("auto", "cpu", "cuda", "reference")
FUSED = {"cpu": cpu, "cuda": cuda}

_warned_about: set[str] = set()


def require_known(backend: object) -> None:
    if backend not in BACKENDS:
        choices = ", ".join(map(repr, BACKENDS))
        raise ValueError(f"Unknown backend {backend!r}. Choose one of {choices}.")


def fused_kernel(variant: Variant, device: torch.device) -> Kernel:
    """The device's fused kernel, self-checked. Raises BackendError with the cause."""
    if device.type not in FUSED:
        raise BackendError(f"there is no fused kernel for {device.type} devices")
    kernel: Kernel = FUSED[device.type].load(variant, device)
    selfcheck.check(kernel, variant, device)
    return kernel


@functools.cache
def kernel_for(backend: str, variant: Variant, device: torch.device) -> Kernel:
    if backend == "reference":
        return reference.load(variant)
    if backend not in ("auto", device.type):
        raise BackendError(f"backend={backend!r} cannot step a parameter on {device}. Use 'auto'.")
    try:
        return fused_kernel(variant, device)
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
        return reference.load(variant)
