"""Fills the kernel cache on all cores. The later steps would build one kernel at a time."""

import argparse
import itertools
import multiprocessing
import os

import torch

from shardq8.codecs import CODECS
from shardq8.kernels import compiler, cpu, cuda, packets
from shardq8.kernels.cuda import nvrtc, runtime
from shardq8.kernels.interface import NATIVE_DTYPES
from tests.kernels.cases import ALL, Case


def _builds(is_brief):
    def in_each_dtype(rule, codecs):
        pairs = itertools.product(codecs, NATIVE_DTYPES)
        return [Case(rule, codec, dtype, dtype, stochastic=True) for codec, dtype in pairs]

    self_checked = in_each_dtype("adamw", CODECS)  # on the CPU as well
    cases = [*self_checked, *in_each_dtype("lamb", ("lattice", "fp32")), *ALL]
    if is_brief:
        cases = self_checked = self_checked[:1]
    target = nvrtc.target_for(runtime.capability(torch.device("cuda", 0)))
    for dtype in [] if is_brief else NATIVE_DTYPES:
        yield (
            _for_gpu,
            tuple(cuda.converter_defines(packets.Coder(dtype))),
            target,
            "cuda/packets.cu",
        )
    for case in cases:
        yield _for_gpu, tuple(cuda.defines(case.variant)), target, "cuda/kernel.cu"
    for case in self_checked:
        yield _for_cpu, tuple(cpu.defines(case.variant)), "cpu/kernel.cpp"


def _for_gpu(defines, target, source):
    nvrtc.build(list(defines), target, source)


def _for_cpu(defines, source):
    compiler.build_library(list(defines), source)


def _build(function, *arguments):
    function(*arguments)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--brief", action="store_true", help="build one kernel for each device")
    builds, cores = dict.fromkeys(_builds(parser.parse_args().brief)), len(os.sched_getaffinity(0))
    # The compilers need no GPU, so they can be forked from a process that has opened one.
    with multiprocessing.get_context("fork").Pool(cores) as pool:
        pool.starmap(_build, builds, chunksize=1)
    print(f"{len(builds)} kernels are in the cache, built on {cores} cores.")


if __name__ == "__main__":
    main()
