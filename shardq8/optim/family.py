"""What sets one optimizer class apart from the others."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from shardq8.errors import CheckpointError
from shardq8.optim.update.updater import ElementwiseUpdater, Updater
from shardq8.rules import Rule


@dataclass(frozen=True)
class Family:
    name: str
    """Checkpoints hold it, so it can never change."""
    rule: Callable[[Mapping[str, Any]], Rule]
    """The rule for a param group."""
    marks: tuple[str, ...]
    """The keys by which to know its param groups, when another library saved them."""
    adapt: Callable[[dict[str, Any]], dict[str, Any]] = dict
    """Completes such a group, or raises CheckpointError where the marks do not tell enough."""
    added_flags: tuple[str, ...] = ()
    """Arguments that all of our classes take, and torch's class of this name does not."""
    default_codec: str = "lattice"
    updater: type[Updater] = ElementwiseUpdater

    def import_group(self, group: dict[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
        if (
            any(key not in group for key in self.marks)
            or len(group.get("betas", ())) != len(defaults.get("betas", ()))
            or any(k in group and k not in defaults for k in ("trust_clip", "trust_coefficient"))
        ):
            raise from_another_rule(group)
        return self.adapt(group)


def from_another_rule(group: Mapping[str, Any]) -> CheckpointError:
    return CheckpointError(f"A param group holds {group}: another rule saved it.")
