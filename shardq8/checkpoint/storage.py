"""Files and folders on any fsspec file system, and ways to change them in one step.

Local paths go to the operating system directly. fsspec would expand `*` and `[` in a name, and
cannot sync to disk.
"""

import contextlib
import ctypes
import errno
import glob
import hashlib
import os
import pathlib
import posixpath
import secrets
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from shardq8._text import printable

PathLike = str | os.PathLike[str]
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


@dataclass(frozen=True)
class Location:
    fs: Any
    path: str

    @classmethod
    def of(cls, path: PathLike) -> "Location":
        text = os.fspath(path)
        if not text:
            raise ValueError("The checkpoint's path is empty.")
        if "://" not in text:
            return cls(LocalFileSystem(), os.path.abspath(os.path.expanduser(text)))
        fs, inner = fsspec.core.url_to_fs(text)
        return cls(fs, inner.rstrip("/"))

    def __str__(self) -> str:
        return printable(self.path if self.is_local else self.fs.unstrip_protocol(self.path))

    def __truediv__(self, name: str) -> "Location":
        return Location(self.fs, posixpath.join(self.path, name))

    @property
    def is_local(self) -> bool:
        return isinstance(self.fs, LocalFileSystem)

    @property
    def parent(self) -> "Location":
        return Location(self.fs, posixpath.dirname(self.path))

    def is_link(self) -> bool:
        return self.is_local and os.path.islink(self.path)

    def resolved(self) -> "Location":
        return Location(self.fs, os.path.realpath(self.path)) if self.is_link() else self

    def destination(self) -> "Location":
        """Where a save goes: through a link, unless that names a neighbour, as `last.ckpt` does."""
        real = self.resolved()
        if real != self and pathlib.Path(real.path).is_relative_to(
            os.path.realpath(self.parent.path)
        ):
            return self
        return real

    def is_file(self) -> bool:
        return bool(self.fs.isfile(self.path))

    def is_folder(self) -> bool:
        if self.is_local:
            return os.path.isdir(self.path)
        return not self.is_file() and bool(self.fs.isdir(self.path))

    def size(self) -> int:
        return os.path.getsize(self.path) if self.is_local else int(self.fs.size(self.path))

    def names(self) -> list[str]:
        if self.is_local:
            return os.listdir(self.path)
        self.refresh()
        paths = (path.rstrip("/") for path in self.fs.ls(self.path, detail=False))
        return [posixpath.basename(path) for path in paths if path != self.path]

    def refresh(self) -> None:
        """Forgets cached listings, which do not show what other processes wrote."""
        self.fs.invalidate_cache()

    def open(self) -> IO[bytes]:
        return open(self.path, "rb") if self.is_local else self.fs.open(self.path, "rb")

    def read(self, start: int, stop: int) -> bytes:
        if not self.is_local:
            return bytes(self.fs.cat_file(self.path, start=start, end=stop))
        with self.open() as file:
            return os.pread(file.fileno(), stop - start, start)

    def make_folder(self) -> None:
        self.fs.makedirs(self.path, exist_ok=True)

    @contextlib.contextmanager
    def create(self) -> Iterator[IO[bytes]]:
        """A new file, which is on the disk when the block ends."""
        try:
            with open(self.path, "wb") if self.is_local else self.fs.open(self.path, "wb") as file:
                yield file
                if self.is_local:
                    file.flush()
                    os.fsync(file.fileno())
        except OSError as error:
            if error.errno and error.filename is None:  # a failed write names no file
                error.filename = self.path
            raise

    def sync_folder(self) -> None:
        if self.is_local:
            with contextlib.suppress(OSError):  # some file systems cannot, and do not need to
                descriptor = os.open(self.path, os.O_RDONLY)
                try:
                    os.fsync(descriptor)
                finally:
                    os.close(descriptor)

    def delete(self) -> None:
        """Removes a file, a link, or a folder with all in it, if there is one."""
        with contextlib.suppress(FileNotFoundError):
            if self.is_link() or not self.is_folder():
                self.fs.rm_file(self.path)
            elif self.is_local:
                shutil.rmtree(self.path)
            else:
                for name in self.names():
                    (self / name).delete()
                self.fs.rmdir(self.path)

    def draft(self) -> "Location":
        """A new hidden name beside this one, which no search for checkpoints matches."""
        return self.parent / f"{self._draft_prefix()}{secrets.token_hex(4)}.tmp"

    def delete_drafts(self) -> None:
        """Those that earlier, killed saves to this name left."""
        with contextlib.suppress(OSError):
            for name in self.parent.names():
                if name.startswith(self._draft_prefix()):
                    (self.parent / name).delete()

    def _draft_prefix(self) -> str:
        name = os.fsencode(posixpath.basename(self.path))
        return f".shardq8-{hashlib.sha256(name).hexdigest()[:12]}-"


def publish(draft: Location, target: Location) -> None:
    """Puts a finished file, folder or link in the place of whatever the target is."""
    if not target.is_local:
        if glob.has_magic(draft.path + target.path):
            target.fs.cp_file(draft.path, target.path)
            draft.delete()
        else:
            target.fs.mv(draft.path, target.path)
        return
    folders = [each.is_folder() and not each.is_link() for each in (draft, target)]
    if not os.path.lexists(target.path) or not any(folders):
        os.replace(draft.path, target.path)
        target.parent.sync_folder()
        return
    if _exchange(draft.path, target.path):
        old = draft
    else:
        # Between these renames the old checkpoint is whole, under a name that says so.
        old = Location(target.fs, f"{target.path}.previous-{secrets.token_hex(4)}")
        os.rename(target.path, old.path)
        try:
            os.rename(draft.path, target.path)
        except OSError:
            os.rename(old.path, target.path)
            raise
    target.parent.sync_folder()
    old.delete()


def _exchange(first: str, second: str) -> bool:
    """Swaps two names atomically, where the system can."""
    rename = getattr(ctypes.CDLL(None, use_errno=True), "renameat2", None)
    if rename is None:
        return False
    if rename(_AT_FDCWD, os.fsencode(first), _AT_FDCWD, os.fsencode(second), _RENAME_EXCHANGE) == 0:
        return True
    code = ctypes.get_errno()
    if code in (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP):
        return False
    raise OSError(code, os.strerror(code), second)


@contextlib.contextmanager
def replacing(target: Location) -> Iterator[Location]:
    """Yields a draft to write, which takes the target's place if the block succeeds."""
    target.parent.make_folder()
    target.delete_drafts()
    draft = target.draft()
    try:
        yield draft
        publish(draft, target)
    except BaseException:
        with contextlib.suppress(OSError):
            draft.delete()
        raise
