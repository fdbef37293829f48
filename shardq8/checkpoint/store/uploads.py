"""Uploads to S3, which replace an object in one step when they are completed.

S3 has no rename. Moving a finished draft into place would copy all of it, a part at a time.
"""

import contextlib
import posixpath
import time
from collections.abc import Callable, Iterator
from typing import IO

from shardq8.checkpoint.store import atomic
from shardq8.checkpoint.store.location import Location


@contextlib.contextmanager
def committed_at_end(target: Location) -> Iterator[IO[bytes]]:
    """Yields a file to write. The target changes only if the block succeeds."""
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


def abort_stale(folder: Location, is_ours: Callable[[str], bool]) -> None:
    """S3 keeps the parts of a killed upload, and charges for them, but lists no file."""
    if not folder.is_on_s3:
        return
    bucket, prefix, _ = folder.fs.split_path(folder.path)
    with contextlib.suppress(OSError):  # a login need not have these rights
        listing = folder.fs.call_s3("list_multipart_uploads", Bucket=bucket, Prefix=prefix)
        for upload in listing.get("Uploads", ()):
            parent, name = posixpath.split(upload["Key"])
            is_stale = time.time() - upload["Initiated"].timestamp() > atomic.REMOTE_IDLE_SECONDS
            if parent == prefix and is_stale and is_ours(name):
                folder.fs.abort_mpu(bucket, upload["Key"], upload["UploadId"])
