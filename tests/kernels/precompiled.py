"""Parses the system's headers once for all kernels, since that is most of a kernel's build."""

import contextlib
import os
import subprocess
from unittest import mock

from shardq8.kernels import cache, compiler

_HEADERS = b"#include <math.h>\n#ifdef __AVX2__\n#include <immintrin.h>\n#endif\n"


def options_for(command):
    """Returns the options that give a compiler's command the headers, parsed under its flags."""
    flags = [word for word in command if not word.startswith(("-DSQ_", "-Wl,", "-shared"))]

    def precompile(folder):
        (folder / "system.h").write_bytes(_HEADERS)
        line = [*flags, "-x", "c++-header", "-c", "system.h", "-o", "built"]
        subprocess.run(line, cwd=folder, check=True)
        return (folder / "built").read_bytes()

    recipe = [*flags, compiler.find_compiler().version, repr(_HEADERS)]
    with mock.patch.object(cache, "sources", dict):  # it includes nothing from csrc
        built = cache.cached(recipe, ".gch", precompile)
    return ["-include", str(built.with_suffix(""))]


@contextlib.contextmanager
def for_cpu_kernels():
    """Speeds up the builds of CPU kernels, whose machine code and place in the cache stay the same.

    A test that chooses a compiler or a cache of its own gets the plain build, as whole programs do.
    """
    run_ninja, shared_cache = compiler._run_ninja, cache.directory()

    def run_with_headers(command, source, folder):
        if "CXX" not in os.environ and cache.directory() == shared_cache:
            command = [*command, *options_for(command)]
        return run_ninja(command, source, folder)

    with mock.patch.object(compiler, "_run_ninja", run_with_headers):
        yield
