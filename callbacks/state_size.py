from typing import TYPE_CHECKING, Any

from shardq8._text import format_bytes, format_table
from shardq8.comm.group import Group
from shardq8.optim.size import state_size
from shardq8.optim.wrapping import with_inner

if TYPE_CHECKING:
    from lightning.pytorch.callbacks import Callback as _Callback
else:
    _Callback = object

_KINDS = ("codes", "scales", "fp32", "steps", "bytes")


class StateSizeReporter(_Callback):
    def __init__(self, verbose: bool = True) -> None:
        """Measures whenever state appears: after the first step, on resume, or on unfreezing.

        Args:
            verbose: Whether to print the table.
        """
        self.verbose = verbose
        self.metrics: dict[str, float] = {}
        self._entries = 0
        self._logged_at = -1

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self.metrics, self._entries, self._logged_at = {}, 0, -1
        self._update(trainer, bar=None)  # until it has started, a bar drops what it is given

    def on_train_batch_end(self, trainer: Any, *_: Any, **__: Any) -> None:
        self._update(trainer, trainer.progress_bar_callback)

    def _update(self, trainer: Any, bar: Any) -> None:
        # Every rank has an entry for every stepped parameter, so all decide alike.
        entries = sum(_entries(each, trainer.global_step) for each in trainer.optimizers)
        changed, self._entries = entries != self._entries, entries
        if changed:
            self.metrics = _measure(trainer)
            if self.verbose and trainer.is_global_zero:
                show = bar.print if bar and bar.is_enabled else print
                show(f"\n{_table(self.metrics, trainer.world_size)}\n")
        step, interval = trainer.global_step, trainer.log_every_n_steps
        due = interval and step % interval == 0 and step != self._logged_at
        if self.metrics and (changed or due):
            self._logged_at = step
            for logger in trainer.loggers:
                logger.log_metrics(dict(self.metrics), step=max(step - 1, 0))


def _entries(optimizer: Any, steps: int) -> int:
    if hasattr(optimizer, "consolidate_state_dict"):  # it holds other parameters on each rank
        return min(steps, 1)
    states = [getattr(each, "state", {}) for each in with_inner(optimizer)]
    return sum(isinstance(held, dict) and bool(held) for state in states for held in state.values())


def _measure(trainer: Any) -> dict[str, float]:
    sizes = [state_size(optimizer) for optimizer in trainer.optimizers]
    own = {kind: sum(getattr(size, kind) for size in sizes) for kind in (*_KINDS, "fp32_bytes")}
    ranks = Group(alone=trainer.world_size == 1, home=trainer.strategy.root_device).everyones(own)
    scopes = {
        "rank": own,
        "max": max(ranks, key=lambda rank: rank["bytes"]),
        "total": {kind: sum(rank[kind] for rank in ranks) for kind in own},
    }
    metrics: dict[str, float] = {
        f"state_size/{scope}_{kind}": values[kind]
        for scope, values in scopes.items()
        for kind in values
    }
    largest = scopes["max"]
    return metrics | {"state_size/saving": largest["fp32_bytes"] / max(largest["bytes"], 1)}


def _table(metrics: dict[str, float], ranks: int) -> str:
    rows = [["Optimizer state", "codes", "scales", "fp32", "steps", "all", "plain fp32"]]
    labels = {"rank": "this rank", "max": "largest rank", "total": f"total over {ranks}"}
    for scope, label in labels.items():
        sizes = (metrics[f"state_size/{scope}_{kind}"] for kind in (*_KINDS, "fp32_bytes"))
        rows.append([label, *map(format_bytes, sizes)])
    saving = f"{metrics['state_size/saving']:.1f} times smaller per rank than unsharded fp32 state"
    return f"{format_table(rows)}\n{saving}"
