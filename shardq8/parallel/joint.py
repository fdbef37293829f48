"""The engine of one optimizer whose parameters are in several models, each with its own engine."""

import dataclasses
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NoReturn, cast

from torch import Tensor, nn
from torch.optim import Optimizer

from shardq8.codecs import Codec
from shardq8.optim.convert import select, select_all
from shardq8.optim.engine import Engine
from shardq8.optim.placement.base import Placement
from shardq8.optim.shard_set import ShardSet
from shardq8.optim.update.updater import Updater
from shardq8.parallel.engine import ModelEngine
from shardq8.parallel.wrappers import unwrapped


class JointEngine(ModelEngine):
    """Leaves each parameter to its model's engine. A parameter's name starts with a number,
    which is its model's.

    The engines number their buckets from 0, so the optimizer sees those numbers interleaved.
    """

    def __init__(self, engines: Sequence[ModelEngine]) -> None:
        self.engines, first = engines, engines[0]
        self.stage, self.sharded = first.stage, first.sharded
        self._numbers: dict[Tensor, int] = {}
        """Each parameter's model. One that has left its model may still be in the optimizer."""
        models = nn.ModuleList(unwrapped(each.module) for each in engines)
        super().__init__(models, first.config, first.groups)
        if self.config.step_in_backward:
            raise ValueError(
                f"This optimizer has parameters of {len(engines)} models, and step_in_backward "
                "steps model by model. Give each model an optimizer, or leave that option out."
            )

    @classmethod
    def check(cls, *_: Any) -> NoReturn:
        raise TypeError("Each model is checked and wrapped by its own engine.")

    def _new_wrapper(self) -> NoReturn:
        self.check()

    @property
    def description(self) -> str:
        return f"{super().description}, over {len(self.engines)} models"

    def synchronised(self) -> dict[Tensor, str]:
        names: dict[Tensor, str] = {}
        for number, engine in enumerate(self.engines):
            for param, name in engine.synchronised().items():
                names.setdefault(param, f"{number}.{name}")
                self._numbers.setdefault(param, number)
        return names

    def require_members(self, params: Any) -> None:
        self._names, params = self.synchronised(), list(params)
        for number, engine in enumerate(self.engines):
            engine.require_members(p for p in params if self._numbers.get(p, 0) == number)

    def _fp32_parameters(self) -> set[Tensor]:
        """Returns those that `fp32_state` selects. A pattern need match in only one model."""
        chosen: set[Tensor] = set()
        for selector in self.config.fp32_state or ():
            found = [select(model, selector) for model in self.module.children()]
            chosen.update(*found if any(found) else [select_all(self.module, [selector])])
        return chosen

    def prepare(self, optimizer: Optimizer) -> None:
        for engine in self.engines:
            engine.prepare(optimizer)

    def check_unconverted(self, optimizer: Optimizer) -> None:
        for engine in self.engines:
            engine.check_unconverted(optimizer)

    def check_converted(self, optimizer: Optimizer) -> None:
        self.engines[0].check_converted(optimizer)

    def register(self, shard_set: ShardSet, earlier: Engine) -> None:
        is_joint = isinstance(earlier, JointEngine)
        befores = cast(JointEngine, earlier).engines if is_joint else [earlier] * len(self.engines)
        if earlier.ranks > 1 and list(cast(Any, earlier).module.children()) != self._models:
            raise RuntimeError(
                "This optimizer is already sharded over other models, or over these in another "
                "order. Prepare the same models in the same order, or make a new optimizer."
            )
        for number, engine in enumerate(self.engines):
            engine.register(shard_set, befores[number] if earlier.ranks > 1 else Engine())

    @property
    def _models(self) -> list[nn.Module]:
        return list(self.module.children())

    def cut_whole_state(self, shard_set: ShardSet) -> None:
        self.engines[0].cut_whole_state(shard_set)  # which goes by the optimizer's placements

    def leave_whole(self, optimizer: Optimizer) -> None:
        for engine in self.engines:
            engine.leave_whole(optimizer)

    def is_attached(self, optimizer: Optimizer) -> bool:
        is_whole = all(optimizer in each.unconverted for each in self.engines)
        return is_whole or super().is_attached(optimizer)

    def admit(self, codecs: Mapping[Tensor, Codec], undivided: bool) -> None:
        self._names = self.synchronised()
        for number, engine in enumerate(self.engines):
            own = {p: codec for p, codec in codecs.items() if self._numbers.get(p, 0) == number}
            engine.admit(own, undivided)

    def placement(self, param: Tensor, undivided: bool) -> Placement:
        number = self._numbers.get(param, 0)
        its = self.engines[number].placement(param, undivided)
        return dataclasses.replace(its, bucket=its.bucket * len(self.engines) + number)

    def copies_of(self, param: Tensor) -> tuple[int, int]:
        return self.engines[self._numbers.get(param, 0)].copies_of(param)

    def require_ready(self) -> None:
        for engine in self.engines:
            engine.require_ready()

    def require_reduced(self, params: Iterable[Tensor]) -> None:
        for engine, own in zip(self.engines, itertools.tee(params, len(self.engines)), strict=True):
            engine.require_reduced(own)

    def step(self, updater: Updater) -> None:
        for number, engine in enumerate(self.engines):
            engine.step(cast(Updater, _OneModelsUpdater(updater, number, len(self.engines))))


class _OneModelsUpdater:
    """Shows an engine the buckets of its own model, under its own numbers."""

    def __init__(self, updater: Updater, number: int, models: int) -> None:
        self._updater, self._number, self._models = updater, number, models

    @property
    def plan(self) -> "_OneModelsUpdater":
        return self

    def live_buckets(self) -> list[int]:
        split = (divmod(each, self._models) for each in self._updater.plan.live_buckets())
        return [bucket for bucket, number in split if number == self._number]

    def update(self, bucket: int) -> None:
        self._updater.update(bucket * self._models + self._number)

    def update_in_background(self, buckets: Sequence[int]) -> None:
        self._updater.update_in_background([each * self._models + self._number for each in buckets])
