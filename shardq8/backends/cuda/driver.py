"""Loads and launches compiled code through the CUDA driver."""

import ctypes
import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from shardq8.backends.cuda.bindings import call, library


class Module:
    """Code in one device's primary context, which is the one that torch uses."""

    def __init__(self, image: bytes, ordinal: int) -> None:
        self._driver = driver = library("driver")
        call(driver.cuInit, 0)
        self._context = call(driver.cuDevicePrimaryCtxRetain, call(driver.cuDeviceGet, ordinal))
        with self.current():
            self._module = call(driver.cuModuleLoadData, image)

    @contextmanager
    def current(self) -> Iterator[None]:
        """The calling thread may be on another device, or on none."""
        call(self._driver.cuCtxPushCurrent, self._context)
        try:
            yield
        finally:
            call(self._driver.cuCtxPopCurrent)

    def function(self, name: str) -> Any:
        with self.current():
            return call(self._driver.cuModuleGetFunction, self._module, name.encode())

    def launch(
        self, function: Any, blocks: int, threads: int, stream: int, words: tuple[int, ...]
    ) -> None:
        """Queues a kernel whose arguments are all 64 bits wide. Call it inside `current()`."""
        self._launch(function, blocks, threads, stream, (words, (ctypes.c_longlong,) * len(words)))

    def launch_with_struct(
        self, function: Any, blocks: int, threads: int, stream: int, words: tuple[int, ...]
    ) -> None:
        """Queues a kernel whose one argument is a struct of exactly these 64-bit words."""
        argument = _struct_of(len(words))(words)
        self._launch(function, blocks, threads, stream, ((argument,), (None,)))

    def _launch(
        self, function: Any, blocks: int, threads: int, stream: int, arguments: Any
    ) -> None:
        shape = (blocks, 1, 1, threads, 1, 1)
        queue = self._driver.CUstream(stream)
        call(self._driver.cuLaunchKernel, function, *shape, 0, queue, arguments, 0)


@functools.cache
def _struct_of(words: int) -> type:
    return type("Words", (ctypes.Structure,), {"_fields_": [("words", ctypes.c_longlong * words)]})
