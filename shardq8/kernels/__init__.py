"""Chooses, builds and checks the kernel for a device."""

import functools
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import TypeVar

import torch

from shardq8.codecs import FP32
from shardq8.kernels import cpu, cuda, packets, quantizer, reference, selfcheck
from shardq8.kernels.interface import BackendError, Kernel, Variant
from shardq8.kernels.quantizer import Quantizer

BACKENDS = ("auto", "cpu", "cuda", "reference")
FUSED = {"cpu": cpu, "cuda": cuda}

_T = TypeVar("_T")
_warned_about: set[str] = set()


def require_known(backend: object) -> None:
    if backend not in BACKENDS:
        choices = ", ".join(map(repr, BACKENDS))
        raise ValueError(f"Unknown backend {backend!r}. Choose one of {choices}.")


def fused_kernel(variant: Variant, device: torch.device) -> Kernel:
    """The device's fused kernel, self-checked. Raises BackendError with the cause."""
    if not variant.rule.slots:
        variant = variant._replace(codec=FP32)  # there is nothing to encode
    kernel: Kernel = _fused(device).load(variant, device)
    selfcheck.check(kernel, variant, device)
    return kernel


@functools.cache
def kernel_for(backend: str, variant: Variant, device: torch.device) -> Kernel:
    return _choose(backend, device, lambda: fused_kernel(variant, device), reference.load(variant))


def name_for(backend: str, variant: Variant, device: torch.device) -> str:
    """The back end that will step this variant. Finding out builds its kernel."""
    try:
        return kernel_for(backend, variant, device).back_end
    except BackendError:  # the step will say why
        return f"{backend} (not available)"


@functools.cache
def quantizer_for(backend: str, dtype: torch.dtype, device: torch.device) -> Quantizer:
    def fused() -> Quantizer:
        run: Quantizer = _fused(device).load_quantizer(dtype, device)
        quantizer.check(run, dtype, device)
        return run

    require_known(backend)
    fallback: Quantizer = quantizer.reference
    return _choose(backend, device, fused, fallback)


@functools.cache
def coder_for(backend: str, dtype: torch.dtype, device: torch.device) -> packets.Coder:
    def fused() -> packets.Coder:
        run: packets.Coder = _fused(device).load_coder(dtype, device)
        packets.check(run, dtype, device)
        return run

    fallback: packets.Coder = packets.reference
    return _choose(backend, device, fused, fallback)


def _fused(device: torch.device) -> ModuleType:
    if device.type not in FUSED:
        raise BackendError(f"there is no fused kernel for {device.type} devices")
    return FUSED[device.type]


def _choose(backend: str, device: torch.device, fused: Callable[[], _T], fallback: _T) -> _T:
    if backend == "reference":
        return fallback
    if backend not in ("auto", device.type):
        raise BackendError(f"backend={backend!r} cannot step a parameter on {device}. Use 'auto'.")
    try:
        return fused()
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
        return fallback
