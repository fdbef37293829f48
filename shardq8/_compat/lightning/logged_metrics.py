"""The metrics that `self.log` has collected, which schedulers and callbacks act on."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypedDict

import torch
from torch import Tensor

from shardq8._compat.lightning.overrides import Overrides

_RESUMED = "resumed:"
_REDUCTIONS = ("mean", "sum", "max", "min")


class Total(TypedDict):
    """The running total of a training metric that is logged with `on_epoch=True`."""

    hook: str
    name: str
    options: dict[str, Any]
    value: Tensor
    samples: Tensor | None


def latest(trainer: Any) -> dict[str, Tensor]:
    """Returns `trainer.callback_metrics` without computing them, which may run a collective."""
    metrics = trainer._logger_connector._callback_metrics
    return {name: each.detach().cpu() for name, each in metrics.items() if torch.is_tensor(each)}


def set_latest(trainer: Any, metrics: dict[str, Tensor]) -> None:
    device = trainer.strategy.root_device
    trainer._logger_connector._callback_metrics.update(
        {name: each.to(device) for name, each in metrics.items()}
    )


def totals(trainer: Any) -> list[Total]:
    """Returns the epoch's totals. They need no copy: Lightning replaces a tensor to add to it."""
    return [
        Total(
            hook=metric.meta.fx.removeprefix(_RESUMED),
            name=metric.meta.name,
            options=_options(metric.meta),
            value=metric.value,
            samples=getattr(metric, "cumulated_batch_size", None),
        )
        for metric in trainer.fit_loop.epoch_loop._results.values()
        if metric.is_tensor and metric.meta.on_epoch and not metric.has_reset
    ]


def _options(meta: Any) -> dict[str, Any]:
    return {
        "reduce_fx": next(name for name in _REDUCTIONS if getattr(meta, f"is_{name}_reduction")),
        "on_step": meta.on_step,
        "prog_bar": meta.prog_bar,
        "logger": meta.logger,
        "sync_dist": meta.sync.should,
        "rank_zero_only": meta.sync.rank_zero_only,
    }


@contextmanager
def adding_to(trainer: Any, saved: list[Total]) -> Iterator[None]:
    """Puts saved totals back, under keys of their own until the module logs the same names again.

    Under the original keys, Lightning would refuse any change to the options of `self.log`.
    """
    results, device = trainer.fit_loop.epoch_loop._results, trainer.strategy.root_device
    for total in saved:
        hook, value = _RESUMED + total["hook"], total["value"].detach().to(device)
        options = total["options"] | {"on_step": False, "sync_dist_fn": trainer.strategy.reduce}
        results.log(hook, total["name"], value, batch_size=1, **options)
        metric = results[f"{hook}.{total['name']}"]
        metric.value, metric.meta.on_step = value, total["options"]["on_step"]
        if total["samples"] is not None:
            metric.cumulated_batch_size = total["samples"].to(device)

    def update(original: Callable[..., None], key: str, *args: Any) -> None:
        earlier, metric = results.pop(_RESUMED + key, None), results[key]
        is_alike = earlier is not None and earlier.meta.reduce_fx == metric.meta.reduce_fx
        if is_alike and metric.is_tensor:
            for name in ("value", "cumulated_batch_size"):
                if hasattr(metric, name):
                    setattr(metric, name, getattr(earlier, name).to(metric.value.device))
        original(key, *args)

    try:
        with Overrides().add(results, update_metrics=update):
            yield
    finally:
        for key in [key for key in results if key.startswith(_RESUMED)]:
            del results[key]
