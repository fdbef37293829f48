"""Compiles the CUDA source. This needs neither a GPU nor a toolkit."""

import ctypes
from collections.abc import Collection, Sequence
from ctypes import byref, c_char_p, c_int, c_void_p

from shardq8.kernels import cache
from shardq8.kernels.cuda import libraries
from shardq8.kernels.interface import BackendError

_OPTIONS = (
    "--std=c++17",
    "--device-as-default-execution-space",  # NVRTC 13.0 takes generic lambdas for host code
    "--ftz=true",
    "--prec-sqrt=false",
    "--fmad=false",  # the source says where to fuse, so dense and guarded tiles get the same bits
)


def version() -> str:
    major, minor = c_int(), c_int()
    _call("nvrtcVersion", byref(major), byref(minor))
    return f"{major.value}.{minor.value}"


def architectures() -> list[int]:
    count = c_int()
    _call("nvrtcGetNumSupportedArchs", byref(count))
    numbers = (c_int * count.value)()
    _call("nvrtcGetSupportedArchs", numbers)
    return list(numbers)


def target_for(capability: int) -> str:
    """Picks machine code if NVRTC knows the card, and otherwise PTX for the driver to finish."""
    known = architectures()
    if capability in known:
        return f"sm_{capability}"
    if capability < min(known):
        raise BackendError(f"NVRTC {version()} cannot compile for sm_{capability}")
    return f"compute_{max(number for number in known if number < capability)}"


def build(defines: Sequence[str], target: str, source: str = "cuda/kernel.cu") -> bytes:
    options = [*_OPTIONS, f"--gpu-architecture={target}", *defines]
    try:
        recipe = [version(), source, *options]
        path = cache.cached(recipe, ".cubin", lambda _: _compile(source, options, target))
        return path.read_bytes()
    except OSError as error:
        raise BackendError(f"the CUDA kernel cannot be stored: {error}") from error


def _compile(source: str, options: Sequence[str], target: str) -> bytes:
    files, program = cache.sources(), c_void_p()
    headers = len(files), _strings(files.values()), _strings([name.encode() for name in files])
    _call("nvrtcCreateProgram", byref(program), files[source], b"main.cu", *headers)
    try:
        encoded = _strings([option.encode() for option in options])
        if libraries.nvrtc().nvrtcCompileProgram(program, len(options), encoded):
            log = _output(program, "ProgramLog")[:-1].decode(errors="replace")
            raise BackendError(f"NVRTC failed:\n{log[-2000:]}")
        return _output(program, "CUBIN" if target.startswith("sm_") else "PTX")
    finally:
        _call("nvrtcDestroyProgram", byref(program))


def _output(program: c_void_p, kind: str) -> bytes:
    size = ctypes.c_size_t()
    _call(f"nvrtcGet{kind}Size", program, byref(size))
    content = ctypes.create_string_buffer(size.value)
    _call(f"nvrtcGet{kind}", program, content)
    return content.raw


def _strings(strings: Collection[bytes]) -> ctypes.Array[c_char_p]:
    return (c_char_p * len(strings))(*strings)


def _call(name: str, *arguments: object) -> None:
    library = libraries.nvrtc()
    if status := getattr(library, name)(*arguments):
        library.nvrtcGetErrorString.restype = c_char_p
        raise BackendError(f"{name} failed with {library.nvrtcGetErrorString(status).decode()}")
