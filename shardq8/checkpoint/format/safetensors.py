"""Writes safetensors files as a stream.

The safetensors package takes either a local path or the whole file in memory, and every tensor on
the host at once. We write to any file system, from any device, a piece at a time.
"""

import contextlib
import json
import math
import os
import zlib
from collections.abc import Iterable, Sequence
from typing import IO, Any, NamedTuple

import torch
from torch import Tensor, nn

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
_WRITEBACK_BYTES = 1 << 24


def is_dense(values: Any) -> bool:
    """Says whether this is a plain tensor with one number in memory for each element."""
    return (
        type(values) in (Tensor, nn.Parameter)
        and values.layout == torch.strided
        and not (values.is_meta or values.is_nested or values.is_quantized)
    )


def identity(tensor: Tensor) -> tuple[Any, ...]:
    """Returns a key that is equal for tied weights, whose tensors need not be one object."""
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


class Entry(NamedTuple):
    name: str
    dtype: torch.dtype
    shape: Sequence[int]
    chunks: Iterable[Tensor]
    """The elements in order, on any device. They are asked for only when their turn comes."""


class Written(NamedTuple):
    size: int
    header_size: int
    header_crc32: int
    entries: dict[str, tuple[int, int]]
    """Each entry's offset in the file, and its checksum."""


def write(entries: Sequence[Entry], file: IO[bytes], checksums: bool = True) -> Written:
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

    offset, flushed, placed = len(header), 0, {}
    for entry in entries:
        first, crc32 = offset, 0
        for chunk in entry.chunks:
            flat = chunk.detach().resolve_conj().resolve_neg().cpu().reshape(-1).contiguous()
            content = flat.view(torch.uint8).numpy().data if flat.numel() else memoryview(b"")
            file.write(content)
            crc32 = zlib.crc32(content, crc32) if checksums else 0
            if (offset := offset + len(content)) - flushed >= _WRITEBACK_BYTES:
                _start_writeback(file, flushed, flushed := offset)
        placed[entry.name] = first, crc32
    return Written(offset, len(header), zlib.crc32(header), placed)


def _start_writeback(file: IO[bytes], start: int, stop: int) -> None:
    """Lets the disk work while the rest is written, so that the final sync finds little to do."""
    with contextlib.suppress(AttributeError, OSError):  # it is for local files, and not on macOS
        os.posix_fadvise(file.fileno(), start, stop - start, os.POSIX_FADV_DONTNEED)
