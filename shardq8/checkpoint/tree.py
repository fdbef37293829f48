"""Walks a checkpoint: dicts, lists and tuples, nested around anything else."""

import copy
from collections.abc import Callable
from typing import Any

Path = tuple[Any, ...]


def replace(tree: Any, select: Callable[[Any], bool], new: Callable[[Path, Any], Any]) -> Any:
    """Returns the tree with the selected nodes replaced. Only their containers are copied."""

    def visit(path: Path, node: Any) -> Any:
        if select(node):
            return new(path, node)
        if not isinstance(node, dict) and type(node) not in (list, tuple):
            return node
        if id(node) in ancestors:
            return node
        ancestors.add(id(node))
        items = node.items() if isinstance(node, dict) else enumerate(node)
        changed = {k: after for k, v in items if (after := visit((*path, k), v)) is not v}
        ancestors.remove(id(node))
        if not changed:
            return node
        # A copy keeps a dict's class, and the `_metadata` of a module's state dict.
        result = copy.copy(node) if isinstance(node, dict) else list(node)
        for key, value in changed.items():
            result[key] = value
        return tuple(result) if isinstance(node, tuple) else result

    ancestors: set[int] = set()
    return visit((), tree)


def find(tree: Any, select: Callable[[Any], bool]) -> dict[Path, Any]:
    found: dict[Path, Any] = {}
    replace(tree, select, found.setdefault)
    return found
