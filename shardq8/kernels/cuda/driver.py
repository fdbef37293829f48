"""Loads and launches compiled code through the CUDA driver."""

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from ctypes import byref, c_int64, c_void_p

from shardq8.kernels.cuda import libraries
from shardq8.kernels.interface import BackendError


class Module:
    """Holds compiled code in a device's primary context, which is the one that torch uses."""

    def __init__(self, image: bytes, ordinal: int) -> None:
        self._driver = libraries.driver()
        device, self._context, self._module = ctypes.c_int(), c_void_p(), c_void_p()
        self._call("cuInit", 0)
        self._call("cuDeviceGet", byref(device), ordinal)
        self._call("cuDevicePrimaryCtxRetain", byref(self._context), device)
        with self.current():
            self._call("cuModuleLoadData", byref(self._module), image)

    @contextmanager
    def current(self) -> Iterator[None]:
        """Switches this thread to the module's device, whichever device it was on."""
        self._call("cuCtxPushCurrent_v2", self._context)
        try:
            yield
        finally:
            self._call("cuCtxPopCurrent_v2", byref(c_void_p()))

    def function(self, name: str) -> c_void_p:
        function = c_void_p()
        with self.current():
            self._call("cuModuleGetFunction", byref(function), self._module, name.encode())
        return function

    def launch(
        self,
        function: c_void_p,
        blocks: int,
        threads: int,
        stream: int,
        words: Sequence[int],
        as_struct: bool = False,
    ) -> None:
        """Queues a kernel. Call it inside `current()`.

        The 64-bit words are the kernel's arguments, or the fields of its only argument.
        """
        arguments = 1 if as_struct else len(words)
        values = (c_int64 * len(words))(*words)
        first = ctypes.addressof(values)
        addresses = (c_void_p * arguments)(*range(first, first + 8 * arguments, 8))
        shape = (blocks, 1, 1, threads, 1, 1)
        self._call("cuLaunchKernel", function, *shape, 0, c_void_p(stream), addresses, None)

    def _call(self, name: str, *arguments: object) -> None:
        """ctypes passes a bare integer as 32 bits, so every handle must be a c_void_p."""
        if status := getattr(self._driver, name)(*arguments):
            cause = ctypes.c_char_p()
            self._driver.cuGetErrorName(status, byref(cause))
            raise BackendError(f"{name} failed with {(cause.value or b'%d' % status).decode()}")
