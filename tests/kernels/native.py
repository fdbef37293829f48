"""Builds the tests' own C++ against csrc, through the kernel cache."""

import functools
import subprocess
from pathlib import Path
from unittest import mock

from shardq8.kernels import cache
from tests.kernels import precompiled

HERE = Path(__file__).parent


class BuildError(Exception):
    pass


def build(command, *inputs, folder=HERE, precompiles=False):
    """Compiles and links files of `folder`, and returns the result's path.

    Inputs that are options, such as libraries, keep their place at the end of the command.
    `precompiles` pays where many builds have the same flags.
    """
    own_sources = [path.read_bytes() for path in sorted(folder.rglob("*")) if _is_source(path)]
    version = _version(command[0])

    def compile_in(scratch):
        cache.write_sources(scratch)
        paths = [folder / name if (folder / name).exists() else name for name in inputs]
        headers = precompiled.options_for(command) if precompiles else []
        line = [*command, *headers, "-I.", *paths, "-o", "built"]
        result = subprocess.run(line, cwd=scratch, capture_output=True, text=True, check=False)
        if result.returncode:
            raise BuildError(result.stderr[:2000])
        return (scratch / "built").read_bytes()

    recipe = [*command, *inputs, repr((version, own_sources))]
    # Only this folder's programs include csrc, so a change there rebuilds no others.
    with mock.patch.object(cache, "sources", cache.sources if folder == HERE else dict):
        path = cache.cached(recipe, ".test", compile_in)
    path.chmod(0o700)
    return path


@functools.cache
def _version(compiler):
    return subprocess.run([compiler, "--version"], capture_output=True, check=True).stdout


def _is_source(path):
    return path.suffix in {".h", ".cpp"}
