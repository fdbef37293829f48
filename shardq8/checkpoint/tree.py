"""Walks a checkpoint: dicts, lists and tuples, nested around anything else."""

import copy
from collections.abc import Callable
from typing import Any

Path = tuple[Any, ...]


def replace(tree: Any, select: Callable[[Any], bool], new: Callable[[Path, Any], Any]) -> Any:
    """Returns the tree with the selected nodes replaced. Only their containers are copied."""
    return _replaced(tree, (), select, new, set())


# Not a closure: one that calls itself is a cycle, which would keep the tensors of `new` alive.
def _replaced(
    node: Any,
    path: Path,
    select: Callable[[Any], bool],
    new: Callable[[Path, Any], Any],
    ancestors: set[int],
) -> Any:
    if select(node):
        return new(path, node)
    if not isinstance(node, dict) and type(node) not in (list, tuple):
        return node
    if id(node) in ancestors:
        return node
    ancestors.add(id(node))
    changed = {
        key: after
        for key, value in (node.items() if isinstance(node, dict) else enumerate(node))
        if (after := _replaced(value, (*path, key), select, new, ancestors)) is not value
    }
    ancestors.remove(id(node))
    if not changed:
        return node
    # A copy keeps a dict's class, and the `_metadata` of a module's state dict.
    result = copy.copy(node) if isinstance(node, dict) else list(node)
    for key, value in changed.items():
        result[key] = value
    return tuple(result) if isinstance(node, tuple) else result


def find(tree: Any, select: Callable[[Any], bool]) -> dict[Path, Any]:
    found: dict[Path, Any] = {}
    replace(tree, select, found.setdefault)
    return found
