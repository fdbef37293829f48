"""NVIDIA's wheels, which stand in for what a CUDA build of torch brings."""

import contextlib
import ctypes
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch


def find(pattern):
    """A file of one of those wheels. Skips the test if there is none."""
    found = (path for root in sys.path for path in sorted(Path(root).glob(f"nvidia/*/{pattern}")))
    return next(found, None) or pytest.skip(f"no wheel of NVIDIA's with {pattern} is installed")


@contextlib.contextmanager
def nvrtc(major):
    """Loads NVRTC as torch does at import, and poses as a build of torch for that CUDA."""
    for name in (f"libnvrtc.so.{major}", f"libnvrtc-builtins.so.{major}.*"):
        ctypes.CDLL(find(f"lib/{name}"))
    with mock.patch.object(torch.version, "cuda", f"{major}.0"):
        yield
