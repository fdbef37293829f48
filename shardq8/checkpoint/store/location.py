"""A file or folder on any fsspec file system.

Local paths go to the operating system directly. fsspec would expand `*` and `[` in a name, and
cannot sync to disk.
"""

import contextlib
import errno
import glob
import os
import pathlib
import posixpath
import re
import shutil
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from shardq8._text import printable

PathLike = str | os.PathLike[str]
_URL = re.compile(r"[^/]*://")  # also a chain, such as simplecache::s3://


def _absolute(path: str) -> str:
    """Resolves `..` as the system does: from where a link points, not from where it lies."""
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
        """Takes a URL, or a local path as `open` reads it, except that `~` is the home folder."""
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
        """Returns where a save to this path goes.

        It follows a link, unless that points within its own folder, as `last.ckpt` does.
        """
        real = self.resolved()
        if real != self and pathlib.Path(real.path).is_relative_to(
            os.path.realpath(self.parent.path)
        ):
            return self
        return real

    def kind(self) -> str | None:
        """Returns "file", "directory" or None. Unlike in fsspec, a refused login raises."""
        try:
            if self.is_local:
                kinds = {stat.S_IFDIR: "directory", stat.S_IFREG: "file"}
                return kinds.get(stat.S_IFMT(os.stat(self.path).st_mode))
            return "directory" if self.fs.info(self.path)["type"] == "directory" else "file"
        except (FileNotFoundError, NotADirectoryError):
            return None

    def is_special(self) -> bool:
        """Says whether the path is a device, a pipe or a socket."""
        return self.is_local and os.path.exists(self.path) and self.kind() is None

    def is_file(self) -> bool:
        return os.path.isfile(self.path) if self.is_local else self.kind() == "file"

    def is_folder(self) -> bool:
        return os.path.isdir(self.path) if self.is_local else self.kind() == "directory"

    def version(self) -> object:
        """Returns a value that changes when the file is replaced, or None if there is no file."""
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
        """Raises if the path's bucket does not exist. Returns whether the login may check that."""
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
    def create(
        self, descriptor: int | None = None, like: "Location | None" = None
    ) -> Iterator[IO[bytes]]:
        """Opens a new file, or the empty one behind `descriptor`, and syncs it at the end.

        It is as private as the file `like`, which it is to replace.
        """
        try:
            with (
                open(self.path if descriptor is None else os.dup(descriptor), "wb")
                if self.is_local
                else self.fs.open(self.path, "wb")
            ) as file:
                if self.is_local and like is not None and like.is_file():
                    with contextlib.suppress(OSError):  # not every file system has permissions
                        os.fchmod(file.fileno(), os.stat(like.path).st_mode & 0o777 | 0o600)
                yield file
                if self.is_local:
                    file.flush()
                    os.fsync(file.fileno())
        except OSError as error:
            if error.errno and error.filename is None:  # a failed write names no file
                error.filename = self.path
            raise

    def sync(self) -> None:
        """Flushes a local file, or the list of names in a local folder, to disk."""
        if self.is_local:
            with contextlib.suppress(OSError):  # some file systems cannot, and do not need to
                descriptor = os.open(self.path, os.O_RDONLY)
                try:
                    os.fsync(descriptor)
                finally:
                    os.close(descriptor)

    def delete_files(self, names: list[str]) -> None:
        """Removes files of this folder, on an object store a thousand in one request."""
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
