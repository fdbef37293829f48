"""The hidden names under which saves write, and how to tell a killed save's from a live one's.

A save first makes a file, its claim, which it keeps locked. The system drops that lock when the
process dies. The claim is also the file that the save finally renames into place. So where locks
do not work, removing a live save's claim makes that save fail, and never publish a broken result.
"""

import contextlib
import hashlib
import os
import re
import secrets
import socket
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO

from shardq8.checkpoint.store import location
from shardq8.checkpoint.store.location import Location

# Older releases left out the host.
_NAME = re.compile(
    r"\.shardq8-(?P<target>[0-9a-f]{12})-(?:(?P<host>[0-9a-f]{8})-)?(?P<tag>[0-9a-f]{8})"
    r"(?P<spare>-0)?\.tmp"
)
# Another machine's lock may not show here, but its writes do. An upload shows only when it ends.
IDLE_SECONDS, REMOTE_IDLE_SECONDS = 600, 24 * 3600


@dataclass(frozen=True)
class Draft:
    target: Location
    tag: str
    descriptor: int | None = None
    """Of a local claim. Some file systems let only the lock's holder write."""

    @classmethod
    def of(cls, target: Location) -> "Draft":
        return cls(target, secrets.token_hex(4))

    @property
    def claim(self) -> Location:
        return self.target.parent / f"{self._stem}.tmp"

    @property
    def spare(self) -> Location:
        """A name for a folder or a link, which is safe for as long as the claim exists."""
        return self.target.parent / f"{self._stem}-0.tmp"

    @property
    def _stem(self) -> str:
        return f".shardq8-{_digest(self.target.name, 12)}-{_this_host()}-{self.tag}"

    def create(self) -> contextlib.AbstractContextManager[IO[bytes]]:
        self.require_claim()
        return self.claim.create(self.descriptor)

    def take_permissions(self) -> None:
        """A file that is overwritten stays as private as it was."""
        if self.descriptor is not None and self.target.is_file():
            with contextlib.suppress(OSError):  # not every file system has permissions
                os.fchmod(self.descriptor, os.stat(self.target.path).st_mode & 0o777 | 0o600)

    def publish(self) -> None:
        try:
            location.publish(self.claim, self.target)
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


def is_for(claim: Location, name: str) -> bool:
    """Whether the save that made this claim was writing to that name."""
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
    """What the block has not published is removed when it ends."""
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
    """A save waits for its lock. One that only asks whether it is held does not."""
    import fcntl  # here, so that the optimizers can be imported on Windows

    fcntl.flock(descriptor, fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH | fcntl.LOCK_NB)


def abandoned(folder: Location, saving: str | None) -> Iterator[tuple[Location, Location | None]]:
    """The claims of killed saves in a folder, each with its target if that exists.

    `saving` is the name that the caller is about to replace. Each claim stays locked until the
    caller asks for the next.
    """
    names = folder.names()
    for found in filter(None, map(_NAME.fullmatch, names)):
        if found["spare"]:
            continue
        claim = folder / found[0]
        with _lock_of(claim) as lock:
            superseded = saving is not None and found["target"] == _digest(saving, 12)
            if lock != "held" and (
                (lock == "free" and found["host"] == _this_host())
                or (superseded and folder.is_local)
                or _is_idle([folder / name for name in names if found["tag"] in name])
            ):
                targets = (folder / n for n in names if _digest(n, 12) == found["target"])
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
    for name in folder.names() if folder.is_local else ():
        found = _NAME.fullmatch(name)
        if found and found["spare"] and not (folder / name.replace("-0.tmp", ".tmp")).is_file():
            with contextlib.suppress(OSError):
                discard(folder / name)


def discard(local: Location) -> None:
    """Renames before it removes, so that half a folder is never found under the old name."""
    doomed = Draft.of(local).spare
    with contextlib.suppress(FileNotFoundError):
        os.rename(local.path, doomed.path)
    doomed.delete()
