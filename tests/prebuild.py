"""Builds what the tests would build at first use. CI runs it while pip keeps one core busy."""

import importlib

from shardq8.kernels import compiler, cpu, cuda
from tests import pretend_gpu
from tests.kernels import cases, emulator, precompiled


def main():
    importlib.import_module("tests.preloaded")  # so that Python compiles those modules
    pretend_gpu.library()
    with precompiled.for_cpu_kernels():
        for case in cases.ALL:
            compiler.build_library(cpu.defines(case.variant))
            emulator.build_image(cuda.defines(case.variant))


if __name__ == "__main__":
    main()
