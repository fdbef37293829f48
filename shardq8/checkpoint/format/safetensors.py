"""Writes safetensors files as a stream.

The safetensors package takes either a local path or the whole file in memory, and every tensor on
the host at once. We write to any file system, from any device, a piece at a time.
"""

import json
import math
import zlib
from collections.abc import Callable, Sequence
from typing import IO, NamedTuple

import torch
from torch import Tensor

DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
    "C64": torch.complex64,
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


class Entry(NamedTuple):
    name: str
    dtype: torch.dtype
    shape: Sequence[int]
    values: Callable[[], Tensor]


class Written(NamedTuple):
    size: int
    header_size: int
    header_crc32: int
    entries: dict[str, tuple[int, int]]
    """Each entry's offset in the file, and its checksum."""


def write(entries: Sequence[Entry], file: IO[bytes]) -> Written:
    entries = sorted(entries, key=lambda entry: -entry.dtype.itemsize)  # keeps each one aligned
    index, end = {}, 0
    for entry in entries:
        start, end = end, end + math.prod(entry.shape) * entry.dtype.itemsize
        dtype, shape = DTYPE_NAMES[entry.dtype], list(entry.shape)
        index[entry.name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps({"__metadata__": {"format": "pt"}, **index}, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    header = len(text).to_bytes(8, "little") + text
    file.write(header)

    offset, placed = len(header), {}
    for entry in entries:
        flat = entry.values().detach().cpu().reshape(-1).contiguous()
        content = flat.view(torch.uint8).numpy().data if flat.numel() else memoryview(b"")
        file.write(content)
        placed[entry.name] = offset, zlib.crc32(content)
        offset += len(content)
    return Written(offset, len(header), zlib.crc32(header), placed)
