"""Kernel sources, and the cache of what has been built from them."""

import atexit
import functools
import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from filelock import FileLock

from shardq8._log import log

_SOURCE_ROOT = Path(__file__).parent.parent / "csrc"
_LOCK_TIMEOUT_SECONDS = 600


@functools.cache
def sources() -> dict[str, bytes]:
    """Returns every file of csrc, by the name that an #include uses."""
    return {
        path.relative_to(_SOURCE_ROOT).as_posix(): path.read_bytes()
        for path in sorted(_SOURCE_ROOT.rglob("*"))
        if path.suffix in {".h", ".cpp", ".cuh", ".cu"}
    }


def write_sources(folder: Path) -> None:
    for name, content in sources().items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)


def directory() -> Path:
    if chosen := os.environ.get("SHARDQ8_CACHE_DIR"):
        return Path(os.path.expanduser(chosen)).absolute()
    base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(base, "shardq8").absolute()


def cached(recipe: Sequence[str], suffix: str, build: Callable[[Path], bytes]) -> Path:
    """Returns the file that `build` makes from the sources, given an empty folder to work in.

    `recipe` names all else that the result depends on. Ranks start together, so one builds while
    the others wait, and the result appears by a rename.
    """
    name = hashlib.sha256(repr((recipe, sources())).encode()).hexdigest()[:32] + suffix
    try:
        return _find_or_build(directory() / name, build)
    except OSError as error:
        log.info("shardq8 cannot cache kernels (%r), and builds them in a temporary folder.", error)
        return _find_or_build(_private_directory() / name, build)


def _find_or_build(path: Path, build: Callable[[Path], bytes]) -> Path:
    if _is_whole(path):
        return path
    path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    with FileLock(path.with_suffix(".lock"), timeout=_LOCK_TIMEOUT_SECONDS):
        if not _is_whole(path):
            with tempfile.TemporaryDirectory(dir=path.parent) as folder:
                content = build(Path(folder))
                staged = Path(folder, "result")
                staged.write_bytes(content)
                staged.replace(path)
            path.with_suffix(".sha256").write_bytes(_digest(content))
    return path


def _is_whole(path: Path) -> bool:
    """Compares a file with its checksum, since loading a truncated library would crash."""
    try:
        return _digest(path.read_bytes()) == path.with_suffix(".sha256").read_bytes()
    except FileNotFoundError:
        return False


def _digest(content: bytes) -> bytes:
    return hashlib.sha256(content).hexdigest().encode()


@functools.cache
def _private_directory() -> Path:
    folder = tempfile.mkdtemp(prefix="shardq8-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)
