"""Measures the CUDA step's machine code: what can be known of its speed without a GPU.

`python -m tests.kernels.machine_code` prints the figures for AdamW.
"""

import itertools
import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch

from shardq8.codecs import CODECS
from shardq8.kernels import cuda
from shardq8.kernels.cuda import nvrtc
from shardq8.kernels.interface import Variant
from shardq8.rules.adam import Adam
from tests.kernels import nvidia

KERNEL = "shardq8_step"
_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\w+\s+)?([A-Z][\w.]*)(.*)")
_LABEL = re.compile(r"\.L_x_\d+")


class Figures(NamedTuple):
    registers: int
    stack_bytes: int
    spills: int
    """Loads and stores of local memory, anywhere in the kernel."""
    # The rest describe one pass of the main loop.
    elements: int
    instructions_per_element: float
    wide_load_bytes: int
    """Read by 16-byte loads."""
    barriers: int
    slowest_dense: float
    """Instructions per element in the longest dense loop, which takes misaligned gradients."""


def measure(variant):
    return figures_from(_usage(variant), _listing(variant), variant)


def stack_bytes(variant):
    """Of all the kernels together."""
    return sum(map(int, re.findall(r"STACK:(\d+)", _usage(variant))))


def parsed(variant, kernel):
    return _parse(_listing(variant), kernel)


def figures_from(usage, listing, variant):
    registers, stack = re.search(rf"Function {KERNEL}:\s+REG:(\d+) STACK:(\d+)", usage).groups()
    opcodes, loops = _parse(listing, KERNEL)
    # Only dense tiles are stored 16 bytes at a time. The stores also tell how many elements a
    # pass takes, however far the compiler has unrolled it.
    dense_loops = [loop for loop in loops if _count(loop, r"STG\..*128")]
    if not dense_loops:
        raise ValueError("no loop has 16-byte stores")
    loop = min(dense_loops, key=len)
    fp32_slots = sum(field.kind == "fp32" for field in variant.codec.fields(variant.rule))
    elements = 16 * _count(loop, r"STG\..*128") // (variant.weight.itemsize + 4 * fp32_slots)
    return Figures(
        registers=int(registers),
        stack_bytes=int(stack),
        spills=_count(opcodes, r"(STL|LDL)\b"),
        elements=elements,
        instructions_per_element=len(loop) / elements,
        wide_load_bytes=16 * _count(loop, r"LDG\..*128"),
        barriers=_count(loop, r"(BAR|MEMBAR)\b"),
        slowest_dense=max(map(len, dense_loops)) / elements,
    )


def _parse(listing, kernel):
    """The opcodes in order, and those that each backward branch spans."""
    code = listing.split(f".text.{kernel}:")[1].split(".section")[0]
    opcodes, labels, loops = [], {}, []
    last_exit = 0
    for line in code.splitlines():
        if label := _LABEL.match(line):
            labels[label[0]] = len(opcodes)
        elif instruction := _INSTRUCTION.search(line):
            _, opcode, operands = instruction.groups()
            opcodes.append(opcode)
            target = _LABEL.search(operands) if opcode.startswith("BRA") else None
            if target and labels.get(target[0], -1) >= last_exit:
                loops.append(opcodes[labels[target[0]] :])
            if opcode == "EXIT":  # what follows and jumps back is a detour, not a loop
                last_exit = len(opcodes)
    return opcodes, loops


def _count(opcodes, pattern):
    return sum(bool(re.match(pattern, opcode)) for opcode in opcodes)


def _usage(variant):
    return _output(variant, "cuobjdump", "--dump-resource-usage")


def _listing(variant):
    return _output(variant, "nvdisasm", "--print-code")


def _output(variant, tool, option):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        Path(cubin.name).write_bytes(nvrtc.build(cuda.defines(variant), "sm_90"))
        command = [nvidia.find(f"bin/{tool}"), option, cubin.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


if __name__ == "__main__":
    with nvidia.nvrtc(13):
        for codec, dtype in itertools.product(CODECS.values(), (torch.float32, torch.bfloat16)):
            print(codec.name, dtype, measure(Variant(Adam(), codec, dtype, dtype, stochastic=True)))
