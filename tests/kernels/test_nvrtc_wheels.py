import ctypes

import torch

from shardq8.kernels.cuda import nvrtc
from tests import ranks
from tests.kernels import nvidia


def _with_the_other_version_loaded(other):
    ctypes.CDLL(other, ctypes.RTLD_GLOBAL)
    torch.version.cuda = "13.0"
    return nvrtc.version()


def test_torchs_nvrtc_is_found_when_torch_has_loaded_another_wheels():
    """torch 2.11 does that wherever a wheel for CUDA 12 is left from an older install."""
    nvidia.find("lib/libnvrtc.so.13")
    other = str(nvidia.find("lib/libnvrtc.so.12"))
    assert ranks.run(_with_the_other_version_loaded, 1, other)[0].startswith("13.")
