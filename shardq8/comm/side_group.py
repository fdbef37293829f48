"""The same ranks over gloo, for background saves. Two threads cannot share one process group."""

import warnings
import weakref
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from shardq8.comm.group import Group

# A job that may never save in the background should not wait long for gloo.
_PATIENCE_IF_UNASKED = timedelta(seconds=30)

_connected: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def connect(group: Group, timeout: timedelta = dist.default_pg_timeout) -> Group:
    """Call it on every rank. The first call that succeeds makes the group."""
    if group.size == 1:
        return group
    main = group.handle or dist.group.WORLD
    assert main is not None
    if main not in _connected:
        with group.together():
            side = _new_group(dist.get_process_group_ranks(main), timeout)
        _connected[main] = side
    return Group(_connected[main], meets=False)


def connect_or_warn(group: Group) -> None:
    """At set-up, so that a cluster on which gloo fails shows long before the first save."""
    try:
        connect(group, _PATIENCE_IF_UNASKED)
    except ConnectionError as error:
        if group.rank == 0:
            warnings.warn(str(error), RuntimeWarning, stacklevel=1)


def _new_group(ranks: list[int], timeout: timedelta) -> Any:
    partial = len(ranks) < dist.get_world_size()  # the others are not here to take part
    try:
        side = dist.new_group(ranks, timeout, "gloo", use_local_synchronization=partial)
    except RuntimeError as error:
        raise ConnectionError(
            "Background saves need the ranks to connect over gloo, which failed. Set "
            "GLOO_SOCKET_IFNAME to a network interface over which the nodes reach each other, or "
            f"do not save in the background. Training is not affected. The cause: {error}"
        ) from error
    side.set_timeout(dist.default_pg_timeout)
    return side
