"""The two libraries that every CUDA build of torch runs on: NVIDIA's driver, and NVRTC."""

import ctypes
import functools
import sys

import torch

from shardq8.backends.work import BackendError


def driver() -> ctypes.CDLL:
    name = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
    return _load(name, "Install NVIDIA's driver, and start a container with its GPUs.")


def nvrtc() -> ctypes.CDLL:
    """torch's own copy, which it has loaded already or put on the library path."""
    if torch.version.cuda is None:
        raise BackendError("this build of torch has no CUDA, and so no NVRTC")
    major = torch.version.cuda.partition(".")[0]
    name = f"nvrtc64_{major}0_0.dll" if sys.platform == "win32" else f"libnvrtc.so.{major}"
    return _load(name, "It comes with torch: reinstall torch with its dependencies.")


@functools.cache
def _load(name: str, remedy: str) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(name)
    except OSError as error:
        raise BackendError(f"{name} cannot be loaded ({error}). {remedy}") from error
