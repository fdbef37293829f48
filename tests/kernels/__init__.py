"""Tests of the codecs and kernels, below the level of the optimizer classes."""
