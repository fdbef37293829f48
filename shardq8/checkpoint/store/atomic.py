"""Changes files and folders so that a kill leaves the old state or the new one, whole.

Everything is written under a hidden name and then renamed into place. What is to be removed is
first renamed to a hidden name. Later saves clear away the hidden names that a kill left.

A save first makes a file, its claim, which it keeps locked. The system drops that lock when the
process dies, which tells a killed save from a live one. The claim is also the file that the save
finally renames into place. So where locks do not work, removing a live save's claim makes that
save fail, and never publish a broken result.
"""

import contextlib
import ctypes
import errno
import glob
import hashlib
import os
import posixpath
import re
import secrets
import shutil
import socket
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import IO

from shardq8.checkpoint.store.location import Location

# Older releases left out the host.
_NAME = re.compile(
    r"\.shardq8-(?P<target>[0-9a-f]{12})-(?:(?P<host>[0-9a-f]{8})-)?(?P<tag>[0-9a-f]{8})"
    r"(?P<spare>-0)?\.tmp"
)
# Another machine's lock may not show here, but its writes do. An upload shows only when it ends.
IDLE_SECONDS, REMOTE_IDLE_SECONDS = 600, 24 * 3600
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


@dataclass(frozen=True)
class Draft:
    """The hidden names of one save to `target`."""

    target: Location
    tag: str
    descriptor: int | None = None
    """The open claim, if it is local. Some file systems let only the lock's holder write."""

    @classmethod
    def of(cls, target: Location) -> "Draft":
        return cls(target, secrets.token_hex(4))

    @property
    def claim(self) -> Location:
        return self.target.parent / f"{self._stem}.tmp"

    @property
    def spare(self) -> Location:
        """A second name, for a folder or a link. No other save clears it while the claim lasts."""
        return self.target.parent / f"{self._stem}-0.tmp"

    @property
    def _stem(self) -> str:
        return f".shardq8-{_digest(self.target.name, 12)}-{_this_host()}-{self.tag}"

    def create(self, like: Location | None = None) -> contextlib.AbstractContextManager[IO[bytes]]:
        self.require_claim()
        return self.claim.create(self.descriptor, like)

    def publish(self) -> None:
        try:
            publish(self.claim, self.target)
        except FileNotFoundError:
            self.require_claim()
            raise

    def require_claim(self) -> None:
        self.claim.refresh()
        if not self.claim.is_file():
            raise FileNotFoundError(
                f"Cannot save to {self.target}: another job removed the files of this save while "
                "it ran. Save again, or give each job a path of its own."
            )


def is_draft(name: str) -> bool:
    return bool(_NAME.fullmatch(name))


def is_claim_for(claim: Location, name: str) -> bool:
    found = _NAME.fullmatch(claim.name)
    return found is not None and found["target"] == _digest(name, 12)


def claimed_tags(folder: Location) -> set[str]:
    return {found["tag"] for found in map(_NAME.fullmatch, folder.names()) if found}


def _digest(text: str, digits: int) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:digits]


def _this_host() -> str:
    return _digest(socket.gethostname(), 8)


@contextlib.contextmanager
def claiming(target: Location) -> Iterator[Draft]:
    """Yields a locked draft. What the block has not published is removed when it ends."""
    draft = _claim(target)
    try:
        yield draft
    finally:
        if target.is_local:
            with contextlib.suppress(OSError):
                draft.spare.delete()
        with contextlib.suppress(OSError):
            draft.claim.delete()
        if draft.descriptor is not None:
            with contextlib.suppress(OSError):  # it repeats the error of a failed write
                os.close(draft.descriptor)


def _claim(target: Location) -> Draft:
    while True:
        draft = Draft.of(target)
        if not target.is_local:
            with draft.claim.create():
                return draft
        descriptor = os.open(draft.claim.path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666)
        with contextlib.suppress(OSError):  # not every file system has locks
            _lock(descriptor, exclusive=True)
        if draft.claim.is_file():
            return Draft(target, draft.tag, descriptor)
        os.close(descriptor)  # another job cleared it away just before it was locked


def _lock(descriptor: int, exclusive: bool) -> None:
    """Waits for an exclusive lock, or tries for a shared one to see if a save is alive."""
    import fcntl  # here, so that the optimizers can be imported on Windows

    fcntl.flock(descriptor, fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH | fcntl.LOCK_NB)


def abandoned(folder: Location, saving: str | None) -> Iterator[tuple[Location, Location | None]]:
    """Yields the claims of killed saves in a folder, each with its target if that exists.

    `saving` is the name that the caller is about to replace. Each claim stays locked until the
    caller asks for the next.
    """
    names = folder.names()
    for found in filter(None, map(_NAME.fullmatch, names)):
        if found["spare"]:
            continue
        claim = folder / found[0]
        with _lock_of(claim) as lock:
            superseded = saving is not None and is_claim_for(claim, saving)
            if lock != "held" and (
                (lock == "free" and found["host"] == _this_host())
                or (superseded and folder.is_local)
                or _is_idle([folder / name for name in names if found["tag"] in name])
            ):
                targets = (folder / name for name in names if is_claim_for(claim, name))
                yield claim, next(targets, None)


@contextlib.contextmanager
def _lock_of(claim: Location) -> Iterator[str]:
    """Yields "held", "free" or "unknown". A lock that is free stays so until the block ends."""
    with contextlib.ExitStack() as stack:
        lock = "unknown"
        try:
            if claim.is_local and claim.is_file():
                _lock(stack.enter_context(claim.open()).fileno(), exclusive=False)
                lock = "free"
        except BlockingIOError:
            lock = "held"
        except OSError:
            pass
        yield lock


def _is_idle(places: list[Location]) -> bool:
    try:
        inside = [p / n for p in places if p.is_folder() and not p.is_link() for n in p.names()]
        written = max(place.modified() for place in (*places, *inside))
    except (OSError, NotImplementedError):  # it is changing, or the file system keeps no times
        return False
    return time.time() - written > (IDLE_SECONDS if places[0].is_local else REMOTE_IDLE_SECONDS)


def remove_unclaimed_spares(folder: Location) -> None:
    for name in folder.names() if folder.is_local and folder.is_folder() else ():
        found = _NAME.fullmatch(name)
        if found and found["spare"] and not (folder / name.replace("-0.tmp", ".tmp")).is_file():
            with contextlib.suppress(OSError):
                discard(folder / name)


def discard(local: Location) -> None:
    """Removes a local folder by way of a rename, so that half of it never has its name."""
    doomed = Draft.of(local).spare
    with contextlib.suppress(FileNotFoundError):
        os.rename(local.path, doomed.path)
    doomed.delete()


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
        target.parent.sync()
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
    target.parent.sync()


def publish_copy(file: Location, spare: Location, target: Location) -> None:
    """Does as `publish` by way of a `spare` name, so that the file keeps its present name too."""
    if not target.is_local:
        target.fs.cp_file(file.path, target.path)
        return
    try:
        os.link(file.path, spare.path)
    except OSError:  # not every file system has hard links
        with file.open() as content, spare.create(like=file) as copy:
            shutil.copyfileobj(content, copy)
    publish(spare, target)


@contextlib.contextmanager
def one_at_a_time(folder: Location) -> Iterator[None]:
    """Makes another job's block on this folder wait, where the file system has locks."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            if folder.is_local:
                stack.callback(os.close, descriptor := os.open(folder.path, os.O_RDONLY))
                _lock(descriptor, exclusive=True)
        yield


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
def uploading(target: Location) -> Iterator[IO[bytes]]:
    """Yields a file on S3, which replaces the target only if the block succeeds.

    S3 has no rename, and moving a finished draft into place would copy all of it.
    """
    file = target.fs.open(target.path, "wb", autocommit=False)
    target.fs.transaction.files.remove(file)  # fsspec would keep it for a transaction to commit
    try:
        yield file
        file.close()
        file.commit()
    except BaseException:
        file.closed = True  # or closing it would upload the rest
        with contextlib.suppress(OSError):
            file.discard()
        raise
    finally:
        target.refresh()


def abort_stale_uploads(folder: Location, is_ours: Callable[[str], bool]) -> None:
    """Frees what killed uploads sent to S3, which charges for it but lists no file."""
    if not folder.is_on_s3:
        return
    bucket, prefix, _ = folder.fs.split_path(folder.path)
    with contextlib.suppress(OSError):  # a login need not have these rights
        listing = folder.fs.call_s3("list_multipart_uploads", Bucket=bucket, Prefix=prefix)
        for upload in listing.get("Uploads", ()):
            parent, name = posixpath.split(upload["Key"])
            is_stale = time.time() - upload["Initiated"].timestamp() > REMOTE_IDLE_SECONDS
            if parent == prefix and is_stale and is_ours(name):
                folder.fs.abort_mpu(bucket, upload["Key"], upload["UploadId"])


def move_in(finished: Location, target: Location) -> None:
    """Moves a local folder's files into another, whose other files stay. It can be repeated."""
    if not finished.is_folder():
        return
    target.make_folder()
    for name in finished.names():
        if (finished / name).is_folder() and not (finished / name).is_link():
            move_in(finished / name, target / name)
        else:
            os.replace((finished / name).path, (target / name).path)
    target.sync()
    finished.delete()
