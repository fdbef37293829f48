"""Compiles the CUDA source. This needs neither a GPU nor a toolkit."""

from collections.abc import Sequence

from shardq8.backends import cache
from shardq8.backends.cuda.bindings import call, library
from shardq8.backends.work import BackendError

_OPTIONS = (
    "--std=c++17",
    "--device-as-default-execution-space",  # NVRTC 13.0 takes generic lambdas for host code
    "--ftz=true",
    "--prec-sqrt=false",
    "--fmad=false",  # the source says where to fuse, so dense and guarded tiles get the same bits
)


def version() -> str:
    return ".".join(map(str, call(library("nvrtc").nvrtcVersion)))


def architectures() -> list[int]:
    return list(call(library("nvrtc").nvrtcGetSupportedArchs))


def target_for(capability: int) -> str:
    """Machine code if NVRTC knows the card, and otherwise PTX for the driver to finish."""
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
    nvrtc = library("nvrtc")
    files = cache.sources()
    headers = len(files), list(files.values()), [name.encode() for name in files]
    program = call(nvrtc.nvrtcCreateProgram, files[source], b"main.cu", *headers)
    try:
        encoded = [option.encode() for option in options]
        if nvrtc.nvrtcCompileProgram(program, len(encoded), encoded)[0] != 0:
            log = bytearray(call(nvrtc.nvrtcGetProgramLogSize, program))
            call(nvrtc.nvrtcGetProgramLog, program, log)
            raise BackendError(f"NVRTC failed:\n{log[:-1].decode(errors='replace')[-2000:]}")
        kind = "CUBIN" if target.startswith("sm_") else "PTX"
        image = bytearray(call(getattr(nvrtc, f"nvrtcGet{kind}Size"), program))
        call(getattr(nvrtc, f"nvrtcGet{kind}"), program, image)
        return bytes(image)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
