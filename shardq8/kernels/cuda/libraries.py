"""The two libraries that every CUDA build of torch runs on: NVIDIA's driver, and NVRTC."""

import ctypes
import functools
import sys
from pathlib import Path

import torch

from shardq8.kernels.interface import BackendError


def driver() -> ctypes.CDLL:
    name = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
    return _load(name, "Install NVIDIA's driver, and start a container with its GPUs.")


def nvrtc() -> ctypes.CDLL:
    """Returns torch's own copy, from its wheels or from the library path."""
    if torch.version.cuda is None:
        raise BackendError("this build of torch has no CUDA, and so no NVRTC")
    major = torch.version.cuda.partition(".")[0]
    return _nvrtc(major)


@functools.cache
def _nvrtc(major: str) -> ctypes.CDLL:
    remedy = "It comes with torch: reinstall torch with its dependencies."
    name = f"nvrtc64_{major}0_0.dll" if sys.platform == "win32" else f"libnvrtc.so.{major}"
    # torch loads one at import, but the wrong one if another CUDA version's wheel is there too.
    packages = Path(torch.__file__).parent.parent
    for pattern in (f"libnvrtc-builtins.so.{major}.*", name):
        for path in packages.glob(f"nvidia/*/lib/{pattern}"):
            _load(str(path), remedy)
    return _load(name, remedy)


@functools.cache
def _load(name: str, remedy: str) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(name)
    except OSError as error:
        raise BackendError(f"{name} cannot be loaded ({error}). {remedy}") from error
