"""Files and folders on any fsspec file system, and ways to change them in one step.

Local paths go to the operating system directly. fsspec would expand `*` and `[` in a name, and
cannot sync to disk.
"""

import contextlib
import ctypes
import errno
import glob
import os
import pathlib
import posixpath
import re
import secrets
import shutil
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from shardq8._text import printable

PathLike = str | os.PathLike[str]
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
_URL = re.compile(r"[^/]*://")  # also a chain, such as simplecache::s3://


def _absolute(path: str) -> str:
    """`..` leads out of where a link points, and not out of the folder that holds the link."""
    parts = pathlib.PurePath(path).parts
    if ".." not in parts:
        return os.path.abspath(path)
    reached = ""
    for part in parts:
        if part == "..":
            with contextlib.suppress(FileNotFoundError):  # a save makes the folders that it needs
                os.stat(os.path.join(reached, part))  # it raises if `reached` is a file
            reached = os.path.dirname(os.path.realpath(reached))
        else:
            reached = os.path.join(reached, part)
    return os.path.abspath(reached)


@dataclass(frozen=True)
class Location:
    fs: Any
    path: str

    @classmethod
    def of(cls, path: PathLike) -> "Location":
        """A local path means what it does to `open`, except that `~` is the home folder."""
        text = os.fsdecode(path)
        if not text:
            raise ValueError("The checkpoint's path is empty.")
        if not _URL.match(text):
            protocol, colon, _ = text.partition(":/")
            if colon and protocol in fsspec.available_protocols():
                raise ValueError(
                    f"{text!r} looks like a URL that has lost a slash, as in pathlib.Path. Pass "
                    f"'{protocol}://...' as a string, or an absolute path for a local folder."
                )
            return cls(LocalFileSystem(), _absolute(os.path.expanduser(text)))
        fs, inner = fsspec.core.url_to_fs(text)
        return cls(fs, _absolute(inner) if isinstance(fs, LocalFileSystem) else inner.rstrip("/"))

    def __str__(self) -> str:
        return printable(self.path if self.is_local else self.fs.unstrip_protocol(self.path))

    def __truediv__(self, name: str) -> "Location":
        return Location(self.fs, posixpath.join(self.path, name))

    @property
    def is_local(self) -> bool:
        return isinstance(self.fs, LocalFileSystem)

    @property
    def is_on_s3(self) -> bool:
        protocols = self.fs.protocol
        return "s3" in ([protocols] if isinstance(protocols, str) else protocols)

    @property
    def parent(self) -> "Location":
        return Location(self.fs, posixpath.dirname(self.path))

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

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

    def kind(self) -> str | None:
        """ "file", "directory" or None. Unlike fsspec's `isfile`, it hides no refused login."""
        try:
            if self.is_local:
                kinds = {stat.S_IFDIR: "directory", stat.S_IFREG: "file"}
                return kinds.get(stat.S_IFMT(os.stat(self.path).st_mode))
            return "directory" if self.fs.info(self.path)["type"] == "directory" else "file"
        except (FileNotFoundError, NotADirectoryError):
            return None

    def is_special(self) -> bool:
        """Whether it is a device, a pipe or a socket."""
        return self.is_local and os.path.exists(self.path) and self.kind() is None

    def is_file(self) -> bool:
        return os.path.isfile(self.path) if self.is_local else self.kind() == "file"

    def is_folder(self) -> bool:
        return os.path.isdir(self.path) if self.is_local else self.kind() == "directory"

    def version(self) -> object:
        """It changes when the file is replaced, and is None if there is no file."""
        try:
            if not self.is_local:
                self.refresh()
                return self.fs.ukey(self.path)
            facts = os.stat(self.path)
            return facts.st_ino, facts.st_size, facts.st_ctime_ns
        except (FileNotFoundError, NotADirectoryError):
            return None

    def modified(self) -> float:
        if self.is_local:
            return os.lstat(self.path).st_mtime
        return float(self.fs.modified(self.path).timestamp())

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

    def read(self, start: int = 0, stop: int | None = None) -> bytes:
        if not self.is_local:
            return bytes(self.fs.cat_file(self.path, start=start, end=stop))
        with self.open() as file:
            file.seek(start)
            return file.read(-1 if stop is None else stop - start)

    def require_bucket(self) -> bool:
        """Raises if the path is in a bucket that does not exist. False if we may not ask."""
        bucket = self.path.partition("/")[0]  # empty where paths start at a root
        try:
            if bucket and Location(self.fs, bucket).kind() is None:
                raise FileNotFoundError(
                    f"The bucket {bucket!r} of {self} does not exist. Check its name, or create it."
                )
        except PermissionError:  # a login may be limited to a part of the bucket
            return False
        return True

    def make_folder(self) -> None:
        if self.is_on_s3 and not self.path:
            raise ValueError(
                "The URL names only a bucket. Add a name, as in s3://bucket/last.ckpt."
            )
        try:
            if self.require_bucket():  # s3fs would create one that it cannot see
                self.fs.makedirs(self.path, exist_ok=True)
        except FileExistsError:
            raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), self.path) from None

    @contextlib.contextmanager
    def create(self, descriptor: int | None = None) -> Iterator[IO[bytes]]:
        """A new file, or the empty one open as `descriptor`. It is on disk when the block ends."""
        try:
            with (
                open(self.path if descriptor is None else os.dup(descriptor), "wb")
                if self.is_local
                else self.fs.open(self.path, "wb")
            ) as file:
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

    def delete_files(self, names: list[str]) -> None:
        """Of this folder. An object store takes a thousand in one request."""
        paths = [(self / name).path for name in names]
        if paths and not self.is_local and not glob.has_magic(self.path):
            self.fs.rm(paths)
            return
        for path in paths:
            with contextlib.suppress(FileNotFoundError):
                self.fs.rm_file(path)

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


def publish(draft: Location, target: Location) -> None:
    """Puts a finished file, folder or link in the place of whatever the target is.

    The old target may be left under the draft's name.
    """
    if not target.is_local:
        if glob.has_magic(draft.path + target.path):
            target.fs.cp_file(draft.path, target.path)
            draft.delete()
        else:
            target.fs.mv(draft.path, target.path)
        return
    folders = [each.is_folder() and not each.is_link() for each in (draft, target)]
    if not os.path.lexists(target.path) or not any(folders):
        try:
            os.replace(draft.path, target.path)
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST, errno.EISDIR, errno.ENOTDIR):
                raise
            raise FileExistsError(
                f"Cannot save to {target}: another job has just saved there. Save again, or give "
                "each job a path of its own."
            ) from error
        target.parent.sync_folder()
        return
    if not _exchange(draft.path, target.path):
        # Between these renames the old checkpoint is whole, under a name that says so.
        old = f"{target.path}.previous-{secrets.token_hex(4)}"
        os.rename(target.path, old)
        try:
            os.rename(draft.path, target.path)
        except OSError:
            os.rename(old, target.path)
            raise
        os.rename(old, draft.path)
    target.parent.sync_folder()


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
