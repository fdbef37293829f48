"""How many collectives this rank has issued. One that is ahead of a waiting rank has gone on."""

import weakref
from collections.abc import Mapping
from typing import Any

from shardq8._compat import c10d_private

Counts = Mapping[str, int]
"""The number of collectives, by process group and back end."""


class Progress:
    """Follows only the groups that we train on. Other threads may use others at their own pace."""

    def __init__(self) -> None:
        self._followed: list[tuple[weakref.ref[Any], str, str]] = []
        self._last_over_gloo: tuple[Counts, dict[str, int]] = {}, {}

    def follow(self, process_group: Any) -> None:
        device_types = {name: kind for kind, name in c10d_private.backends(process_group).items()}
        self._followed += [(weakref.ref(process_group), *each) for each in device_types.items()]

    def on_devices(self) -> dict[str, int]:
        """Counts NCCL's collectives, which is quick. Under NCCL a rank can run far ahead."""
        return self._operations("nccl", "xccl")

    def everywhere(self) -> dict[str, int]:
        """Counts gloo's too, which is slow. Its own count includes sends, in which ranks differ."""
        operations = self._operations("gloo")
        then, counts = self._last_over_gloo
        if operations != then:
            issued = c10d_private.gloo_collectives_issued().items()
            recorded = {f"{name}/gloo": count for name, count in issued}
            # Before a group's first operation, the record is of an earlier group of that name.
            counts = {key: 0 for key, number in operations.items() if not number}
            counts |= {key: count for key, count in recorded.items() if operations.get(key)}
            self._last_over_gloo = operations, counts
        return self.on_devices() | counts

    def _operations(self, *backends: str) -> dict[str, int]:
        return {
            f"{group.group_name}/{backend}": c10d_private.operations_issued(group, device_type)
            for reference, backend, device_type in self._followed
            if backend in backends
            and (group := reference())
            and not c10d_private.is_destroyed(group)
        }


def ahead(counts: Counts, of: Counts) -> dict[str, int]:
    """Picks the counts that are the higher, among the groups that both ranks belong to."""
    return {key: count for key, count in counts.items() if count > of.get(key, count)}
