"""Kernels that run in a process of their own, which starts faster than Python with torch."""

import os
import struct
import subprocess

import torch

from shardq8.codecs import CORRECTION
from shardq8.kernels import table
from shardq8.kernels.interface import PLAIN, split
from tests.kernels import native
from tests.kernels.harness import CPU, with_census

_ROW_WORDS = 18
_STEP_WORD, _CORRECTION_WORD = 9, 16
_CENSUS_WORD = -3  # from the scratch space


class KernelCrashedError(Exception):
    pass


def load(variant, chunk, command, launcher=()):
    """`command` compiles csrc. With CUDA's defines in it, the kernel is the emulator's."""
    program = native.build(command, "standalone.cpp")

    def kernel(work, controls=PLAIN):
        rows, grads, hypers = split(work)
        packed = table.Table(rows, variant, CPU, chunk)
        packed.fill(grads, hypers, controls)
        words = memoryview(packed.words).cast("q")
        buffers, relocations = [], []
        census = (
            [] if controls.census is None else [(packed.scratch + _CENSUS_WORD, controls.census)]
        )
        for word, tensor in [*_addresses(work, variant), *census]:
            words[word] -= tensor.untyped_storage().data_ptr()
            buffers.append(torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()))
            relocations += [word, len(buffers)]

        message = [
            _words(packed.segments, packed.scratch, packed.chunks_before[-1], 1 + len(buffers))
        ]
        for content in [packed.words, *(buffer.numpy().tobytes() for buffer in buffers)]:
            message += [_words(len(content)), content]
        message.append(_words(len(buffers), *relocations))
        output = _run([*launcher, program], b"".join(message))
        for buffer, result in zip(buffers, output.split(list(map(len, buffers))), strict=True):
            buffer.copy_(result)

    return with_census(kernel, variant)


def _addresses(work, variant):
    """Each word of the table that points into a tensor. No two tensors may share memory."""
    for row, (segment, grad, _) in enumerate(work):
        first = row * _ROW_WORDS
        yield from [(first, segment.weight), (first + 1, grad)]
        yield first + _STEP_WORD, segment.state["step"]
        if variant.corrected:
            yield first + _CORRECTION_WORD, segment.state[CORRECTION.name]
        for index, slot in enumerate(variant.rule.slots):
            for field in variant.codec.slot_fields(slot):
                part = field.kind == "scales"
                yield first + _STEP_WORD + 1 + 2 * index + part, segment.state[field.name]


def _words(*numbers):
    return struct.pack(f"{len(numbers)}q", *numbers)


def _run(command, message):
    environment = {**os.environ, "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0"}
    result = subprocess.run(command, input=message, capture_output=True, env=environment)
    if result.returncode:
        raise KernelCrashedError(result.stderr.decode(errors="replace"))
    return torch.frombuffer(bytearray(result.stdout), dtype=torch.uint8)
