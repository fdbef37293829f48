"""Builds the CPU kernel with ninja and the machine's C++ compiler."""

import functools
import os
import platform
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import ninja
import torch

from shardq8.kernels import cache
from shardq8.kernels.interface import BackendError

_FLAGS = (
    "-std=c++17",
    "-O2",
    "-pthread",
    "-fvisibility=hidden",
    "-fno-exceptions",
    "-fno-math-errno",
    "-fno-strict-aliasing",
    "-ffp-contract=off",  # the source says where to fuse, so every compiler gives the same bits
)
_AVX2 = ("-mavx2", "-mfma", "-mf16c")
ISA_FLAGS = {
    "AVX2": _AVX2,
    "AVX512": (*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"),
}


class Compiler(NamedTuple):
    command: tuple[str, ...]
    version: str


def instruction_set() -> str:
    """Returns the instruction set that torch has chosen, which ATEN_CPU_CAPABILITY overrides."""
    if platform.machine().lower() in {"aarch64", "arm64"}:
        return "NEON"
    capability = torch.backends.cpu.get_cpu_capability()
    return capability if capability in ISA_FLAGS else "portable"


def find_compiler() -> Compiler:
    if os.name != "posix":
        raise BackendError("the CPU kernel is built on Linux and macOS only")
    if chosen := os.environ.get("CXX", "").strip():
        return _identify(chosen)
    for name in ("c++", "g++", "clang++"):
        if shutil.which(name):
            return _identify(name)
    raise BackendError("no C++ compiler was found: install g++ or clang++, or set CXX")


@functools.cache
def _identify(command_line: str) -> Compiler:
    try:
        program, *arguments = (
            [command_line] if shutil.which(command_line) else shlex.split(command_line)
        )
        command = (os.path.abspath(shutil.which(program) or program), *arguments)
        result = subprocess.run(
            [*command, "--version"], capture_output=True, check=True, timeout=60
        )
    except (OSError, ValueError, subprocess.SubprocessError) as error:
        raise BackendError(f"the C++ compiler {command_line!r} does not run: {error}") from error
    return Compiler(command, result.stdout.decode(errors="replace").partition("\n")[0])


def code_flags(instruction_set: str) -> list[str]:
    return [*_FLAGS, *ISA_FLAGS.get(instruction_set, ())]


def build_library(defines: Sequence[str], source: str = "cpu/kernel.cpp") -> Path:
    compiler = find_compiler()
    command = [*compiler.command, *code_flags(instruction_set()), "-shared", "-fPIC", *defines]
    recipe = [
        *command,
        source,
        compiler.version,
        platform.system(),
        platform.machine(),
        *platform.libc_ver(),
    ]
    return cache.cached(recipe, ".so", functools.partial(_run_ninja, command, source))


def _run_ninja(command: Sequence[str], source: str, folder: Path) -> bytes:
    # With the sources copied in, no path of the user's has to be written into the build file.
    cache.write_sources(folder)
    if any("\n" in word for word in command):
        raise BackendError(f"ninja cannot run a command with a line break: {command!r}")
    escaped = shlex.join(command).replace("$", "$$")
    rules = f"rule cxx\n  command = {escaped} -I. $in -o $out\nbuild kernel.so: cxx {source}\n"
    (folder / "build.ninja").write_bytes(os.fsencode(rules))

    program = shutil.which("ninja", path=ninja.BIN_DIR or None) or shutil.which("ninja")
    if program is None:
        raise BackendError("ninja was not found: pip install ninja")
    result = subprocess.run([program, "--quiet"], cwd=folder, capture_output=True, check=False)
    if result.returncode or not (folder / "kernel.so").exists():
        output = (result.stdout + result.stderr).decode(errors="replace").strip()
        raise BackendError(f"the C++ compiler failed:\n{output[-2000:]}")
    return (folder / "kernel.so").read_bytes()
