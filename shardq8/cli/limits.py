"""Bounds the work that an odd file can cause, before the command unpickles or walks it."""

import math
import pickletools
import zipfile
from typing import IO, Any

from shardq8.checkpoint.format import manifest, sealed
from shardq8.checkpoint.store import folders
from shardq8.checkpoint.store.location import Location
from shardq8.errors import CheckpointError

MOST_DEPTH = 100
_OR_TRUST = "If you trust the file, pass --trust"
_FILLING = {"APPEND", "APPENDS", "SETITEM", "SETITEMS", "ADDITEMS", "BUILD"}
# torch's format from before 1.6 has three small pickles before that of the content.
_OLD_PICKLES = 4


def check_shape(shape: Any) -> int:
    """Checks a shape from a file, and returns its number of elements."""
    if not isinstance(shape, list | tuple) or len(shape) > manifest.MOST_DIMENSIONS:
        raise CheckpointError(f"a shape is no list of up to {manifest.MOST_DIMENSIONS} sizes")
    are_sizes = all(type(size) is int and 0 <= size < 2**63 for size in shape)
    if not are_sizes or math.prod(filter(None, shape)) >= 2**63:
        raise CheckpointError("a shape is damaged, or has 2^63 elements or more")
    return math.prod(shape)


def check_growth(stored: int, unpacked: int, allowance: int = 1 << 28) -> None:
    """Refuses a small file that compression, or tensors that repeat memory, would make huge."""
    if unpacked > allowance + 20 * stored:
        raise CheckpointError(f"its {stored:,} bytes unpack to {unpacked:,}. {_OR_TRUST}")


def check_checkpoint(location: Location) -> None:
    """Checks a checkpoint's torch file. A missing or damaged one is left to the reader."""
    if location.is_folder():
        index = location / folders.MANIFEST
        if not index.is_file():
            return
        try:
            location /= manifest.parse(index.read(0, manifest.MOST_BYTES)).rest.name
        except CheckpointError:
            return
    if location.is_file():
        with sealed.blaming(location), location.open() as file:
            check_torch_file(file)


def check_torch_file(file: IO[bytes]) -> None:
    size = file.seek(0, 2)
    file.seek(0)
    start = file.read(2)
    file.seek(0)
    try:
        if start == b"\x80\x02":
            for _ in range(_OLD_PICKLES):
                _check_pickle(file)
        elif start == b"PK":
            with zipfile.ZipFile(file) as archive:
                check_growth(size, sum(record.file_size for record in archive.infolist()))
                for record in archive.infolist():
                    if record.filename.lower().endswith("/data.pkl"):
                        check_growth(size, record.file_size, 1 << 20)  # it is slow to run
                        with archive.open(record) as content:
                            _check_pickle(content)
    except (CheckpointError, MemoryError):
        raise
    except Exception:  # it is damaged, and the reader says how
        return


def _check_pickle(file: IO[bytes]) -> None:
    """Bounds a pickle's nesting and repeats before loading it, since hashing walks tuples."""
    roots, operations = _outline(file)
    budget, ancestors = 10**6 + 10 * operations, set[int]()

    def visit(node: list[Any]) -> None:
        nonlocal budget
        budget -= len(node)
        if budget < 0:
            raise CheckpointError(f"it repeats shared containers too often to list. {_OR_TRUST}")
        if len(ancestors) > MOST_DEPTH:
            raise CheckpointError(f"it nests containers over {MOST_DEPTH} deep. {_OR_TRUST}")
        ancestors.add(id(node))
        for child in node:
            if type(child) is list and id(child) not in ancestors:
                visit(child)
        ancestors.remove(id(node))

    visit(roots)


def _outline(file: IO[bytes]) -> tuple[list[Any], int]:
    """Runs a pickle with a plain list in the place of each object, and counts its operations."""
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[Any, Any] = {}
    operations = 0
    try:
        for operation, argument, _ in pickletools.genops(file):
            operations, name, takes = operations + 1, operation.name, operation.stack_before
            if name == "MARK":
                marks.append(len(stack))
            elif name == "MEMOIZE" or name.endswith("PUT"):
                memo[len(memo) if argument is None else argument] = stack[-1]
            elif name.endswith("GET"):
                stack.append(memo[argument])
            elif name != "STOP" and (takes or operation.stack_after):
                has_mark = pickletools.markobject in takes
                first = marks.pop() - (name in _FILLING) if has_mark else len(stack) - len(takes)
                taken, stack[first:] = stack[first:], []
                stack.append(_made_from(name, argument, taken))
    except CheckpointError:
        raise
    except (ValueError, LookupError):
        pass  # torch would still build all that comes before the damage
    return stack, operations


def _made_from(operation: str, argument: Any, taken: list[Any]) -> Any:
    if operation in _FILLING:
        target = taken[0] if type(taken[0]) is list else []
        target += taken[1:]
        return target
    if operation == "REDUCE" and taken[0] in ("builtins bytearray", "__builtin__ bytearray"):
        for length in taken[1] if type(taken[1]) is list else ():
            check_growth(0, length if type(length) is int else 0)
    return taken if argument is None else argument
