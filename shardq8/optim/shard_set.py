"""The inside of an optimizer: its shards, and the course of its step. Users never see it."""

import dataclasses
import enum
import functools
import warnings
import weakref
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future
from operator import attrgetter, itemgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from shardq8 import _interrupts
from shardq8._compat import torch_private
from shardq8._plain import plain_settings
from shardq8.codecs import FP32, Codec, codec_named, require_suited
from shardq8.kernels.cuda import runtime
from shardq8.kernels.interface import NATIVE_DTYPES, Hyper
from shardq8.nn import stable_parameters
from shardq8.optim import background, checks
from shardq8.optim.engine import Engine
from shardq8.optim.family import Family
from shardq8.optim.options import OPTION_NAMES, check_options
from shardq8.optim.pinned import Slabs
from shardq8.optim.placement import deepspeed_flat, dtensor
from shardq8.optim.shard import Shard, label_for
from shardq8.optim.state.param_state import ParamState, codec_of
from shardq8.optim.update.clipping import PendingClip
from shardq8.optim.update.plan import BoundPlan, StepPlan
from shardq8.optim.update.updater import SkipCount, Updater
from shardq8.rules import Layerwise, Rule

Group = Mapping[str, Any]
_options, _dtype = itemgetter(*OPTION_NAMES), attrgetter("dtype")
_unfinished: "weakref.WeakKeyDictionary[ShardSet, Unfinished]" = weakref.WeakKeyDictionary()


class Unfinished(enum.Enum):
    """Why a step has begun and not ended. Its weights may then not be saved."""

    FAILED_STEP = background.FAILED
    FAILED_BACKWARD = (
        "The last backward pass failed half way, and step_in_backward=True had stepped some of the "
        "weights by then. They can be neither saved nor stepped again. Resume from the last "
        "checkpoint."
    )
    DISCARDED = (
        "A gradient was zeroed or dropped between backward and step(), but step_in_backward=True "
        "had stepped with it by then. To skip a batch, look at the loss before backward. To freeze "
        "a parameter, call requires_grad_(False). Resume from the last checkpoint."
    )
    AWAITS_STEP = (
        "With step_in_backward=True the last backward pass has stepped these weights, and "
        "optimizer.step() must come next. To accumulate gradients, set "
        "model.require_backward_grad_sync = False for all passes but the last, or use Fabric's "
        "no_backward_sync. With several optimizers, freeze the parameters that a pass is not meant "
        "to step."
    )


def shard_set_of(optimizer: Any) -> "ShardSet":
    """The attribute is private, since a public one would be a promise to users."""
    return optimizer._shard_set  # noqa: SLF001


def require_finished_steps(models: Iterable[nn.Module]) -> None:
    """Raises if a step of these models is half done. A save of weights alone needs this too."""
    held = {id(p) for model in models for p in model.parameters()} if _unfinished else set()
    for shard_set in list(_unfinished):
        if not held.isdisjoint(map(id, shard_set.planned_params())):
            shard_set.require_finished_step()


class ShardSet:
    """This rank's shards of one optimizer's parameters. Its engine decides where they lie."""

    def __init__(self, optimizer: Optimizer, family: Family) -> None:
        # Users and engines assign its `param_groups` and `state`, so they are read at each use.
        self.optimizer: Any = weakref.proxy(optimizer)
        self.family, self.engine = family, Engine()
        self.fp32_params: set[Tensor] = set()
        self.clip, self.skipped = PendingClip(), SkipCount()
        self.swap = deepspeed_flat.SwapDetector()
        self.blank_names: dict[str, str] = {}
        """The very strings that blank entries got as their codec. A load puts others there."""
        self._admitted: dict[int, int] | None = None
        self._kept_names: dict[Tensor, str] = {}
        self.restart()

    def restart(self) -> None:
        """Forgets the plan and any unfinished step, once the state has been replaced."""
        self._plan, self._outline = StepPlan([]), object()
        self.is_blank = False
        """Whether the state exists only because torch's `get_state_dict` asked for some."""
        self._settings_in_backward: object = None
        self._stepped_in_backward: list[Tensor] = []
        self._in_background: list[Future[None]] = []
        """The updates that the last step left to the host's worker thread."""
        _unfinished.pop(self, None)

    def guard_state(self) -> None:
        """Turns the plain dicts that a copy or a pickle holds into `ParamState` again."""
        states = self.optimizer.state
        for group in self.groups():
            rule = self.family.rule(group)
            for param in filter(states.get, group["params"]):
                if codec := codec_of(rule, states[param]):
                    is_whole = not dtensor.is_dtensor(param)
                    states[param] = ParamState(states[param], rule, codec, param.shape, is_whole)

    def groups(self) -> list[dict[str, Any]]:
        """Returns copies of the param groups, with the defaults for whatever they lack."""
        defaults = self.optimizer.defaults
        return [defaults | group for group in self.optimizer.param_groups]

    @property
    def needs_matrices(self) -> bool:
        return self.family.rule(self.optimizer.defaults).needs_matrices

    def params(self) -> list[Tensor]:
        return [param for group in self.optimizer.param_groups for param in group["params"]]

    def planned_params(self) -> list[Tensor]:
        """Returns the last step's parameters, which are known even if the optimizer is gone."""
        return [shard.param for shard in self._plan.shards]

    def holds(self, param: Tensor) -> bool:
        return param in self.optimizer.state or id(param) in (self._admitted or ())

    def names(self) -> dict[Tensor, str]:
        """Returns the model's names if we know the model, and otherwise those the user gave."""
        names: dict[Tensor, str] = {}
        for group in self.optimizer.param_groups:
            names |= dict(zip(group["params"], group.get("param_names", ()), strict=False))
            names |= {p: name for p in group["params"] if (name := self.engine.name(p))}
        names |= {param: name for param, name in self._kept_names.items() if param in names}
        return names if len(set(names.values())) == len(names) else {}

    def keep_names(self) -> None:
        """Its checkpoints go on using today's names, although the engine takes another model."""
        self._kept_names = self.names()

    def complete(self, group: dict[str, Any]) -> None:
        """Fills in and checks a new param group."""
        for key, value in self.optimizer.defaults.items():
            group.setdefault(key, value)
        group.update(plain_settings(group, self.optimizer.defaults))
        if group["codec"] is None:
            group["codec"] = self.optimizer.defaults["codec"]
        check_options(group)
        rule = self.family.rule(group)
        rule.hyperparameters(group)
        require_suited(codec_named(group["codec"]), rule, self.family.name)
        for param in group["params"]:
            is_odd = param.requires_grad and param.dtype not in NATIVE_DTYPES
            if is_odd or (rule.needs_matrices and param.dim() != 2):
                position = list(map(id, self.params())).index(id(param))
                label = label_for(self.names().get(param), position, param.shape)
                checks.check_dtype(param.dtype, label)
                checks.check_matrix(param, label)
        self.fp32_params |= stable_parameters().intersection(group["params"])
        least_size = group["min_8bit_size"] if group["codec"] != "fp32" and rule.slots else None
        self.swap.note(group["params"], least_size, self.fp32_params)

    def require_whole(self, what: str) -> None:
        if self.engine.ranks > 1:
            raise RuntimeError(
                f"{what} of a sharded optimizer would hold one rank's state alone. Call "
                "shardq8.save, trainer.save_checkpoint or fabric.save on every rank."
            )

    def require_finished_step(self) -> None:
        if self._in_background:
            background.wait(self._in_background)
            if not any(update.exception() for update in self._in_background):
                _unfinished.pop(self, None)
            self._in_background = []
        if why := _unfinished.get(self):
            raise RuntimeError(why.value)

    def use(self, engine: Engine) -> None:
        self.engine, self._admitted, self._outline = engine, None, object()
        self._kept_names = {}

    def admit(self) -> None:
        """Tells the engine if parameters have come, gone or been resized."""
        params = self.params()
        identities = dict(zip(map(id, params), map(Tensor.numel, params), strict=True))
        if identities != self._admitted:
            self._admitted = identities
            try:
                self.engine.admit(self.codecs(), self.needs_matrices)
            except BaseException:
                self._admitted = None
                raise

    def codecs(self) -> dict[Tensor, Codec]:
        ruled = [(group, self.family.rule(group)) for group in self.groups()]
        return {p: self._codec(p, group, rule) for group, rule in ruled for p in group["params"]}

    def shards_for(self, groups: Sequence[Group]) -> list[Shard]:
        """Returns this rank's shard of each parameter, under these settings."""
        for group in groups:
            check_options(group)
        self.admit()
        is_flat = self.swap.is_swapped(self.params())
        place = functools.partial(self.engine.placement, undivided=self.needs_matrices)
        names, position = self.names(), -1
        found: dict[Tensor, Shard] = {}
        for number, group in enumerate(groups):
            rule = self.family.rule(group)
            require_suited(codec_named(group["codec"]), rule, self.family.name)
            for param in group["params"]:
                position += 1
                is_narrow = param.dtype != torch.float32
                corrected = is_narrow and group["master_weights"]
                shard = Shard(
                    param,
                    names.get(param),
                    position,
                    number,
                    rule,
                    self._codec(param, group, rule),
                    corrected,
                    is_narrow and group["stochastic_rounding"] and not corrected,
                    group["backend"],
                    deepspeed_flat.placement(param) if is_flat else place(param),
                )
                found.setdefault(param, shard)
        offloaded = [s for s in found.values() if groups[s.group]["offload"] and s.param.is_cuda]
        for gpu in {shard.device for shard in offloaded} - {torch.device("cpu")}:
            shards = [shard for shard in offloaded if shard.device == gpu]
            slabs = Slabs(gpu, sum(s.state_bytes for s in shards if s.param.requires_grad))
            found |= {shard.param: dataclasses.replace(shard, slabs=slabs) for shard in shards}
        return list(found.values())

    def plan(self, groups: Sequence[Group] | None = None) -> StepPlan:
        """Returns the step's plan, which is made anew only when a parameter or option changes."""
        groups, params = groups or self.groups(), self.params()
        outline = [
            [(self.family.rule(group), len(group["params"]), _options(group)) for group in groups],
            *(list(map(fact, params)) for fact in (id, type, Tensor.size, _dtype)),
            len(self.fp32_params),
        ]
        if outline != self._outline:
            self.admit()
            # One that the model still has may come back, and then keeps its fp32 state.
            self.fp32_params -= {
                shard.param
                for shard in self._plan.shards
                if shard.codec == FP32
                and not (self.holds(shard.param) or self.engine.name(shard.param))
            }
            self._plan = StepPlan(self.shards_for(groups))
            self._outline = [*outline[:-1], len(self.fp32_params)]
        return self._plan

    def step(self, loss_scale: Tensor | None, found_inf: Tensor | None) -> None:
        """Whatever can be refused is refused before the first weight changes."""
        if not (follows_backward := _unfinished.get(self) is Unfinished.AWAITS_STEP):
            self.require_finished_step()
        elif not all(
            p.grad is not None and self.engine.is_stepped(p) for p in self._stepped_in_backward
        ):
            _unfinished[self] = Unfinished.DISCARDED
            self.require_finished_step()
        groups, states, capturing = self.groups(), self.optimizer.state, runtime.is_capturing()
        if is_first := not states:  # Accelerate swaps in DTensors after the parameters were given
            self.fp32_params |= stable_parameters().intersection(self.params())
        for group in groups if capturing else ():
            checks.check_capture(group)
        plan, hypers = self.plan(groups), self._hypers(groups)
        self.engine.require_ready()
        self.engine.require_reduced(shard.param for shard in plan.shards)
        if self._settings_in_backward is not None:
            left = [shard.param for shard in plan.shards if not self.engine.is_stepped(shard.param)]
            plan = plan.subset(None, left)
        if is_blank := is_first and torch_private.called_by_dcp():
            self.require_whole("state_dict()")
        bound = plan.bind(states, capturing, functools.partial(self._check_partitions, groups))
        self.is_blank = is_blank
        if is_blank:
            return
        clip = self.clip.take(bound.params)
        updater = self._updater(plan, bound, groups, hypers, (clip, loss_scale, found_inf))
        with _interrupts.deferred():
            _unfinished[self] = Unfinished.FAILED_STEP
            updater.start()
            self.engine.step(updater)
            # Autograd cannot see a write through a pointer.
            torch.autograd.graph.increment_version(bound.params)
            self._in_background = updater.in_background
            if not self._in_background:
                del _unfinished[self]
        if follows_backward and _comparable(hypers) != self._settings_in_backward:
            warnings.warn(
                "A hyperparameter changed between backward and step(). With step_in_backward=True "
                "that is too late for this step. Set it before the backward pass.",
                RuntimeWarning,
                stacklevel=1,
            )

    def begin_in_backward(self) -> None:
        """Fixes the settings with which this backward pass steps."""
        self.require_finished_step()
        groups = self._groups_in_backward = self.groups()
        self.plan(groups)
        self._hypers_in_backward = self._hypers(groups)
        self._settings_in_backward = _comparable(self._hypers_in_backward)
        self._stepped_in_backward = []

    def start_in_backward(self, bucket: int, params: Sequence[Tensor]) -> Updater:
        """Counts the step of a bucket's parameters, and returns their updater."""
        plan = self._plan.subset(bucket, params)
        bound = plan.bind(self.optimizer.state, False, lambda: None)
        updater = self._updater(plan, bound, self._groups_in_backward, self._hypers_in_backward)
        _unfinished[self] = Unfinished.FAILED_BACKWARD
        self._stepped_in_backward += bound.params
        updater.start()
        torch.autograd.graph.increment_version(bound.params)
        return updater

    def end_in_backward(self) -> None:
        _unfinished[self] = Unfinished.AWAITS_STEP

    def _hypers(self, groups: Sequence[Group]) -> list[Hyper]:
        return [_hyper(group, self.family.rule(group)) for group in groups]

    def _check_partitions(self, groups: Sequence[Group]) -> None:
        if self.swap.is_swapped(self.params()):
            rule, name = self.family.rule(groups[0]), self.optimizer.__class__.__name__
            needs_wholes = isinstance(rule, Layerwise) or rule.needs_matrices
            self.swap.check_step(name, needs_wholes, _skips(groups))

    def _updater(
        self,
        plan: StepPlan,
        bound: BoundPlan,
        groups: Sequence[Group],
        hypers: Sequence[Hyper],
        scales: Sequence[Tensor | None] = (),
    ) -> Updater:
        updater = self.family.updater(plan, bound, self.optimizer.state, groups, hypers)
        if scales:
            updater.scale_gradients(*scales)
        # Every rank has the same groups, so all take a census or none does, whatever they own.
        skipped = self.skipped if _skips(groups) else None
        needs_norms = isinstance(self.family.rule(groups[0]), Layerwise)
        if needs_norms or skipped is not None:
            updater.take_census(needs_norms, skipped)
        return updater

    def _codec(self, param: Tensor, group: Group, rule: Rule) -> Codec:
        is_small = param.size().numel() < group["min_8bit_size"]
        if is_small or param in self.fp32_params or not rule.slots:
            return FP32
        return codec_named(group["codec"])


def _skips(groups: Sequence[Group]) -> bool:
    return any(group["skip_nonfinite"] for group in groups)


def _comparable(hypers: Sequence[Hyper]) -> object:
    """Reading a learning rate on a GPU would wait for it, so its version stands in."""
    return [(lr if not isinstance(lr, Tensor) else _mark_of(lr), *others) for lr, *others in hypers]


def _mark_of(lr: Tensor) -> float:
    return float(lr) if lr.is_cpu else torch_private.version(lr)


def _hyper(group: Group, rule: Rule) -> Hyper:
    """The kernel reads an fp32 tensor lr on its own device, so that the host need not."""
    lr = group["lr"]
    if isinstance(lr, Tensor):
        lr = lr.view(()) if lr.is_cpu else lr.view(()).float()
    else:
        lr = float(lr)
    return Hyper(lr, rule.hyperparameters(group), bool(group["maximize"]))
