"""NVIDIA's cuda-bindings, imported on first use, with failures as exceptions."""

import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

from shardq8.backends.work import BackendError


def library(name: str) -> ModuleType:
    try:
        return importlib.import_module(f"cuda.bindings.{name}")
    except ImportError as error:
        raise BackendError(f"pip install cuda-bindings for the CUDA kernel ({error})") from error


def call(function: Callable[..., tuple[Any, ...]], *arguments: Any) -> Any:
    """Returns the call's results: none, one, or a list of them."""
    try:
        status, *results = function(*arguments)
    except RuntimeError as error:  # the shared library, or this function of it, is missing
        raise BackendError(f"{function.__name__} is not available: {error}") from error
    if status != 0:
        raise BackendError(f"{function.__name__} failed with {status.name}")
    return results[0] if len(results) == 1 else results
