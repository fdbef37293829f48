import secrets
import time

from shardq8 import _torch_private
from shardq8.comm.group import Group

GRACE_SECONDS = 10.0


class RollCall:
    """Tells a rank that raised whether all did.

    It uses the store and no collective, since the others may be inside a different one.
    """

    def __init__(self, group: Group) -> None:
        self._key = f"shardq8/failed/{group.rank_zeros(secrets.token_hex(8))}"
        self._size = group.size
        self._verdict: bool | None = None

    def all_failed(self) -> bool:
        if self._verdict is None:
            try:
                self._verdict = self._call()
            except RuntimeError:  # the store went down with its rank
                self._verdict = False
        return self._verdict

    def _call(self) -> bool:
        store, verdict = _torch_private.default_store(), f"{self._key}/verdict"
        deadline = time.monotonic() + GRACE_SECONDS
        present = store.add(self._key, 1)
        while present < self._size and time.monotonic() < deadline and not store.check([verdict]):
            time.sleep(0.02)
            present = store.add(self._key, 0)
        # The first to decide decides for all, so a late rank cannot start a save alone.
        return bool(store.compare_set(verdict, "", str(present == self._size)) == b"True")
