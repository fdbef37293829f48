"""The same ranks over gloo, for background saves. Two threads cannot share one process group."""

import warnings
import weakref
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from shardq8._compat import c10d_private
from shardq8.comm.group import Group

# A job that may never save in the background should not wait long for gloo.
_PATIENCE_IF_UNASKED = timedelta(seconds=30)
_PATIENCE_IF_ASKED = timedelta(minutes=5)

_connected: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
_given_up: weakref.WeakSet[Any] = weakref.WeakSet()


def connect(group: Group, timeout: timedelta = _PATIENCE_IF_ASKED) -> Group:
    """Call it on every rank. The first call that succeeds makes the group."""
    if group.size == 1:
        return group
    main = group.handle or dist.group.WORLD
    assert main is not None
    if main not in _connected:
        group.everyones(None)  # so that a rank that is late does not use up the others' patience
        with group.together():
            side = _new_group(main, timeout)
        _connected[main] = side
    return Group(_connected[main], meets=False)


def connect_or_warn(group: Group) -> None:
    """Connects at set-up, so that a cluster on which gloo fails shows long before a save."""
    try:
        connect(group, _PATIENCE_IF_UNASKED)
    except ConnectionError as error:
        _warn(group, error)


def if_reachable(group: Group) -> Group | None:
    """Returns the group, or None where gloo fails. Only a job's first save tries to connect."""
    main = group.handle or dist.group.WORLD
    if group.size > 1 and main in _given_up and main not in _connected:
        return None
    try:
        return connect(group)
    except ConnectionError as error:
        _given_up.add(main)
        _warn(group, error)
        return None


def _warn(group: Group, error: ConnectionError) -> None:
    if group.rank == 0:
        outcome = "Without it, training waits for each save."
        warnings.warn(f"{error} {outcome}", RuntimeWarning, stacklevel=1)


def _new_group(main: Any, timeout: timedelta) -> Any:
    ranks = dist.get_process_group_ranks(main)
    partial = len(ranks) < dist.get_world_size()  # the others are not here to take part
    try:
        side = dist.new_group(ranks, timeout, "gloo", use_local_synchronization=partial)
    except RuntimeError as error:
        raise ConnectionError(
            f"Background saves need the ranks to connect over gloo, which failed ({error}). Set "
            "GLOO_SOCKET_IFNAME to a network interface over which the nodes reach each other."
        ) from error
    side.set_timeout(max(c10d_private.timeout(main), dist.default_pg_timeout))
    return side
