"""Ordinary torch files, with a checksum over every byte in the zip archive's comment.

torch.save drops the comment, so a file that a user edited and saved again has none. It is held to
the checksums of its records, which torch writes but does not read.
"""

import contextlib
import importlib.util
import os
import pickle
import re
import zipfile
import zlib
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

import torch

from shardq8._text import printable
from shardq8.errors import CheckpointError
from shardq8.optim.state import schema

_SEAL = re.compile(rb"shardq8 (\d{4}) ([0-9a-f]{8})")
_SEAL_BYTES, _CRC_BYTES = 21, 8
_READ_BYTES = 1 << 22


class Verified(NamedTuple):
    checksum: int | None
    """The checksum of the whole file, or of its records' checksums, if it has either."""
    version: int | None
    """The format version in the seal, if there is one."""
    plain: bool
    """Whether it is a zip archive whose records take no more memory than they take on disk."""


class _Sealer:
    """A file that checksums what torch writes, and holds back the length of the zip comment."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._held = file, b""
        self._crc = 0
        self.error: BaseException | None = None

    def write(self, content: Any) -> None:
        if self.error:  # torch goes on to close the archive, and would abort on a second failure
            return
        view = memoryview(content).cast("B")
        if len(view) < 2:
            view, self._held = memoryview(self._held + bytes(view)), b""
        try:
            self._pass_on(self._held)
            self._pass_on(view[:-2])
        except BaseException as error:  # torch would report it as an "unexpected pos"
            self.error = error
        self._held = bytes(view[-2:])

    def flush(self) -> None:
        pass

    def seal(self) -> int:
        if self.error:
            raise self.error
        assert self._held == b"\0\0", "torch.save wrote a comment of its own"
        self._pass_on(_SEAL_BYTES.to_bytes(2, "little") + b"shardq8 %04d " % schema.FORMAT_VERSION)
        self._file.write(b"%08x" % self._crc)
        return self._crc

    def _pass_on(self, content: bytes | memoryview) -> None:
        self._crc = zlib.crc32(content, self._crc)
        self._file.write(content)


def write(content: Any, file: IO[bytes]) -> int:
    """Saves as torch.save does, adds the seal, and returns the checksum."""
    sealer: Any = _Sealer(file)
    try:
        torch.save(content, sealer)
        return sealer.seal()
    finally:
        sealer.error = None  # its cycle runs through torch's C++, where no collector finds it


@contextlib.contextmanager
def blaming(location: object) -> Iterator[None]:
    """Adds the file's name to a CheckpointError that the block raises."""
    try:
        yield
    except CheckpointError as error:
        named = CheckpointError(printable(f"Cannot load {location}: {str(error).rstrip('.')}."))
        # A traceback would print the cause, and names from the file with it, as they are.
        is_harmless = str(error.__cause__).replace("\n", "").replace("\t", "").isprintable()
        raise named from (error.__cause__ if is_harmless else None)
    except MemoryError as error:
        raise CheckpointError(
            f"Cannot load {printable(location)}: it needs more host memory than this process can "
            "get. Use a machine with more memory, or fewer ranks on each."
        ) from error


def checksum(file: IO[bytes], size: int) -> int:
    """Returns the CRC-32 of the file's first `size` bytes."""
    file.seek(0)
    crc, buffer = 0, memoryview(bytearray(min(size, _READ_BYTES)))
    for offset in range(0, size, _READ_BYTES):
        count = file.readinto(buffer[: size - offset])  # type: ignore[attr-defined]
        crc = zlib.crc32(buffer[:count], crc)
    return crc


def verify(file: IO[bytes]) -> Verified:
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    start = file.read(9)
    file.seek(max(size - _SEAL_BYTES, 0))
    seal = _SEAL.fullmatch(file.read())
    if seal:
        if checksum(file, size - _CRC_BYTES) != int(seal[2], 16):
            raise CheckpointError("its checksum does not match, so it is damaged")
        schema.check_version(int(seal[1]))
    elif not start.startswith(b"PK") and not zipfile.is_zipfile(file):
        if start[8:] == b"{":
            raise CheckpointError(
                "it is a safetensors file, which holds weights alone. Load it with "
                "shardq8.load(path, model)"
            )
        if start == b"version h":
            raise CheckpointError("it is a Git LFS pointer. Run `git lfs pull`")
        if start.startswith(b"\x80\x02"):
            return Verified(None, None, plain=False)  # torch's format from before 1.6
    try:
        with zipfile.ZipFile(file) as archive:
            records = archive.infolist()
            stored = all(record.compress_type == zipfile.ZIP_STORED for record in records)
            plain = stored and sum(record.file_size for record in records) <= size
            if seal:
                return Verified(int(seal[2], 16), int(seal[1]), plain)
            return Verified(_verify_records(archive), None, plain)
    except (
        zipfile.BadZipFile,
        EOFError,
        NotImplementedError,
        UnicodeError,
        zlib.error,
    ) as error:
        raise CheckpointError(f"it is truncated, damaged or no torch file ({error})") from error


def _verify_records(archive: zipfile.ZipFile) -> int | None:
    if archive.comment and len(archive.comment) <= _SEAL_BYTES:
        raise CheckpointError("its checksum is damaged or cut short")
    if not archive.comment and archive.fp:
        archive.fp.seek(-2, 2)
        if archive.fp.read() == _SEAL_BYTES.to_bytes(2, "little"):
            raise CheckpointError("it is truncated")
    records = archive.infolist()
    if any(
        record.is_dir() or record.external_attr & 0x10 or record.flag_bits & 1 for record in records
    ):
        raise CheckpointError("its table of contents is damaged")  # torch would skip the record
    if any(record.header_offset < 0 for record in records):
        raise CheckpointError("its table of contents is damaged")
    if not any(record.CRC for record in records):
        return None  # saved under torch.serialization.set_crc32_options(False)
    if damaged := archive.testzip():
        raise CheckpointError(f"the checksum of its record {damaged!r} does not match")
    return zlib.crc32(repr([record.CRC for record in records]).encode())


def load(file: IO[bytes], weights_only: bool | None, mapped: bool) -> Any:
    """With `mapped`, tensors are read as they are used, and the file must not change in place."""
    try:
        try:
            return _load(file, weights_only, mapped)
        except pickle.UnpicklingError as error:
            if "torchao.optim" not in str(error) or not importlib.util.find_spec("torchao"):
                raise
            importlib.import_module("torchao.optim")  # it declares its tensors safe
            return _load(file, weights_only, mapped)
    except pickle.UnpicklingError as error:
        needed = re.search(r"GLOBAL (\S+)", str(error))
        cause = f"it holds {needed[1] if needed else 'an object'}"
        if "not in the zipfile format" in str(error):
            cause = "it is in torch's format from before 1.6"
        raise CheckpointError(
            f"{cause}, which weights_only=True does not unpickle. If you trust the file, pass "
            "weights_only=False"
        ) from error
    except (RuntimeError, EOFError, LookupError) as error:
        raise CheckpointError(f"torch cannot read it ({error})") from error


def _load(file: IO[bytes], weights_only: bool | None, mapped: bool) -> Any:
    file.seek(0)
    if not mapped:
        return torch.load(file, map_location="cpu", weights_only=weights_only, mmap=False)
    # torch maps only by name, and the file's own name may by now belong to a newer checkpoint.
    os.lseek(file.fileno(), 0, os.SEEK_SET)  # macOS opens this name at the descriptor's position
    name = f"/dev/fd/{file.fileno()}"
    return torch.load(name, map_location="cpu", weights_only=weights_only, mmap=True)
