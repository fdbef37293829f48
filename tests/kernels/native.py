"""Builds the tests' own C++ against csrc, through the kernel cache."""

import subprocess
from pathlib import Path

from shardq8.backends import cache

HERE = Path(__file__).parent


def build(command, *inputs):
    """Compiles and links files of this folder or of csrc, and returns the result's path.

    Inputs that are options, such as libraries, keep their place at the end of the command.
    """
    own_sources = [path.read_bytes() for path in sorted(HERE.rglob("*")) if _is_source(path)]
    version = subprocess.run([command[0], "--version"], capture_output=True, check=True).stdout

    def compile_in(folder):
        cache.write_sources(folder)
        paths = [HERE / name if (HERE / name).exists() else name for name in inputs]
        line = [*command, "-I.", *paths, "-o", "built"]
        result = subprocess.run(line, cwd=folder, capture_output=True, text=True, check=False)
        assert result.returncode == 0, result.stderr
        return (folder / "built").read_bytes()

    path = cache.cached([*command, *inputs, repr((version, own_sources))], ".test", compile_in)
    path.chmod(0o700)
    return path


def _is_source(path):
    return path.suffix in {".h", ".cpp"}
