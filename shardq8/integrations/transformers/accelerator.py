"""An Accelerator that wraps models as `shardq8.shard` does, where it would use DDP."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from shardq8._compat import transformers_private
from shardq8.checkpoint import restoring
from shardq8.comm.group import Group
from shardq8.config import Config
from shardq8.integrations.transformers import (
    refusals,
    saves,
    state_files,
    whole_weights,
)
from shardq8.optim.optimizer import Optimizer8bit
from shardq8.parallel import setup
from shardq8.parallel.blocks import find_blocks, matches
from shardq8.parallel.engine import ModelEngine, engine_of, engines_with, release
from shardq8.parallel.joint import JointEngine
from shardq8.parallel.unconverted import params_of
from shardq8.parallel.wrappers import LocalModel, unwrapped
from shardq8.parallel.zero1.ddp import Stage1Model

_EVERY_PROCESS_SAVES = (
    "Each holds a shard of the optimizer's state, and they write one folder between them. Move the "
    "call out of any block such as `if accelerator.is_main_process:`."
)


@dataclasses.dataclass
class Sharding:
    config: Config
    group: Group
    device: torch.device
    wrappers: list[nn.Module]
    arriving: Sequence[nn.Module] = ()
    """The models in the call of `prepare` that is running."""

    @property
    def shards_weights(self) -> bool:
        return self.config.keeps_rows(self.group.size == 1, self.device)

    def release(self) -> None:
        while self.wrappers:
            release(self.wrappers.pop())


def adapt(accelerator: Any, config: Config) -> None:
    refusals.check_accelerator(accelerator, config)
    _with_its_ddp_options(accelerator, config)
    refusals.check_unprepared(accelerator)
    insert_class(accelerator, ShardedAccelerator)
    accelerator.shardq8 = Sharding(config, ranks_of(accelerator), accelerator.device, [])
    for model in transformers_private.prepared_models(accelerator):  # as DPO's reference model is
        if not isinstance(model, DistributedDataParallel):
            accelerator.shard_weights(model)


def insert_class(target: object, ours: type) -> None:
    """Gives an object that the user has constructed the methods of a subclass of ours.

    `ours` comes just before its own base, so a user's overrides run and `super()` finds it.
    """
    if not isinstance(target, ours):
        theirs: type = type(target)
        target.__class__ = _combined(theirs, ours)


@functools.cache
def _combined(theirs: type, ours: type) -> type:
    bases = (ours,) if issubclass(ours, theirs) else (theirs, ours)
    # Model cards and loggers record the class's name.
    return type(theirs.__name__, bases, {"__module__": theirs.__module__})


def ranks_of(accelerator: Any) -> Group:
    home = None if accelerator.device.type == "cpu" else accelerator.device
    return Group(alone=accelerator.num_processes == 1, home=home)


def _with_its_ddp_options(accelerator: Any, config: Config) -> Config:
    options = accelerator.ddp_handler.to_kwargs() if accelerator.ddp_handler else {}
    if accelerator.multi_device:
        options["device_ids"] = [accelerator.device.index]
    elif config.offloads_all:
        options["device_ids"] = [accelerator.device]
    return config.with_ddp_options({**options, **config.ddp_options})


def _for_one_of(models: Sequence[nn.Module], model: nn.Module, config: Config) -> Config:
    """Leaves out the choices of blocks that fit only the job's other models."""
    others = [each for each in map(unwrapped, models) if each is not model]
    blocks = config.blocks and [
        selector
        for selector in config.blocks
        if matches(model, selector) or not any(matches(each, selector) for each in others)
    ]
    if config.blocks and not blocks:
        return dataclasses.replace(config, blocks=None, activation_checkpointing=False)
    if config.activation_checkpointing and not blocks and not find_blocks(model, None):
        is_for_others = any(find_blocks(each, None) for each in others)
        return dataclasses.replace(config, activation_checkpointing=not is_for_others)
    return dataclasses.replace(config, blocks=blocks)


class ShardedAccelerator(Accelerator):  # type: ignore[misc]
    shardq8: Sharding

    def prepare(self, *args: Any, device_placement: Sequence[bool | None] | None = None) -> Any:
        """Prepares the models first, since an optimizer is sharded by their engines."""
        places = [None] * len(args) if device_placement is None else device_placement
        if len(args) < 2 or len(places) != len(args):
            return super().prepare(*args, device_placement=device_placement)
        order = sorted(range(len(args)), key=lambda at: not isinstance(args[at], nn.Module))
        self.shardq8.arriving = [each for each in args if isinstance(each, nn.Module)]
        try:
            prepared = super().prepare(
                *(args[at] for at in order), device_placement=[places[at] for at in order]
            )
        finally:
            self.shardq8.arriving = ()
        return tuple(prepared[order.index(at)] for at in range(len(args)))

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> nn.Module:
        sharding, wrappers = self.shardq8, self.shardq8.wrappers
        if isinstance(model, Stage1Model | LocalModel):
            if model not in wrappers:
                raise TypeError("This model is sharded already. Prepare its .module instead.")
            return model
        if sharding.shards_weights:  # the engine moves it to the device a block at a time
            device_placement = False
        if evaluation_mode or not any(param.requires_grad for param in model.parameters()):
            module = super().prepare_model(model, device_placement, evaluation_mode=True)
            self.shard_weights(module)
            return module
        for earlier in [each for each in wrappers if unwrapped(each) is unwrapped(model)]:
            wrappers.remove(earlier)
            release(earlier)
        # It may have been prepared before, as by an evaluation.
        transformers_private.forget_preparation(model)
        self.unwrap_model(model, keep_fp32_wrapper=False)
        # That mode places, autocasts and compiles, and leaves out only DDP.
        module = super().prepare_model(model, device_placement, evaluation_mode=True)
        transformers_private.forget_preparation(module)
        models = [*sharding.arriving, *transformers_private.prepared_models(self)]
        wrapper = self._wrap(module, _for_one_of(models, unwrapped(module), sharding.config))
        if self.ddp_handler and isinstance(wrapper, DistributedDataParallel):
            self.ddp_handler.register_comm_hook(wrapper)
        # A script for one process may reach for `model.config`, since Accelerate wraps nothing.
        return module if type(wrapper) is LocalModel else wrapper

    def shard_weights(self, model: nn.Module) -> None:
        """At stage 3, shards a model that is not being trained, or not yet. It needs no wrapper."""
        if self.shardq8.shards_weights and not engines_with(model.modules()):
            config, module = self.shardq8.config, unwrapped(model)
            blocks = [each for each in config.blocks or () if matches(module, each)] or None
            config = dataclasses.replace(config, blocks=blocks, activation_checkpointing=False)
            self._wrap(module, config)

    def _wrap(self, module: nn.Module, config: Config) -> nn.Module:
        self.shardq8.group.meet("accelerator.prepare")
        wrapper, _ = setup.wrap(module, _with_its_ddp_options(self, config), self.shardq8.group)
        self.shardq8.wrappers.append(wrapper)
        return wrapper

    def prepare_optimizer(self, optimizer: Optimizer, device_placement: bool | None = None) -> Any:
        bare = state_files.bare(optimizer)
        engine = _engine_for(bare, self.shardq8.wrappers)
        if not engine.is_attached(bare):
            if getattr(vars(bare).get("step"), "__self__", None) is bare:
                del vars(bare)["step"]  # Accelerate's loss scaling leaves the class's method there
            engine.attach([bare])
        if optimizer in transformers_private.prepared_optimizers(self):
            return optimizer
        # Accelerate places state by way of `state_dict`, and the engine has placed it.
        is_placed = isinstance(bare, Optimizer8bit) or self.shardq8.shards_weights
        return super().prepare_optimizer(bare, False if is_placed else device_placement)

    def get_state_dict(self, model: nn.Module, unwrap: bool = True) -> Any:
        """At stage 3, only a process that saves gets the weights, whole and on its host."""
        state_dict = super().get_state_dict(model, unwrap)
        if not whole_weights.is_sharded(model):
            return state_dict
        on_each_node = self.project_configuration.save_on_each_node
        is_writer = self.is_local_main_process if on_each_node else self.is_main_process
        return whole_weights.on_the_host(state_dict, is_writer)

    def unwrap_model(
        self, model: nn.Module, keep_fp32_wrapper: bool = True, keep_torch_compile: bool = True
    ) -> nn.Module:
        if isinstance(model, Stage1Model | LocalModel):
            model = model.module
        return super().unwrap_model(model, keep_fp32_wrapper, keep_torch_compile)

    @contextlib.contextmanager
    def no_sync(self, model: nn.Module) -> Iterator[None]:
        engine = engine_of(model)
        with engine.accumulating() if engine else super().no_sync(model):
            yield

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        with contextlib.ExitStack() as stack:
            # With `sync_each_batch`, Accelerate accumulates outside `no_sync`.
            for engine in map(engine_of, () if self.sync_gradients else self.shardq8.wrappers):
                stack.enter_context(engine.accumulating() if engine else contextlib.nullcontext())
            super().backward(loss, **kwargs)

    def save_state(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> Any:
        """Keeps an earlier save until this one is whole, where Accelerate would remove it first."""
        project, group = self.project_configuration, self.shardq8.group
        group.meet("accelerator.save_state", way_out=_EVERY_PROCESS_SAVES)
        save = functools.partial(self._save_whole, args=args, kwargs=kwargs)
        if project.automatic_checkpoint_naming:
            with saves.numbered(project, group):
                return save(None)
        if output_dir is None:
            raise ValueError("save_state needs a folder, unless automatic_checkpoint_naming is on.")
        target = Path(output_dir).expanduser()  # as Accelerate's `load_state` does
        with saves.named(target, group, self.is_local_main_process) as draft:
            save(str(draft))
        return target

    def _save_whole(self, output_dir: str | None, args: Any, kwargs: Any) -> Any:
        group = self.shardq8.group
        with transformers_private.optimizers_hidden(self) as optimizers:
            saved = super().save_state(output_dir, *args, **kwargs)
        group.everyones(None)  # each rank writes its own random state
        with group.together():
            if self.is_local_main_process:
                saves.sync(Path(saved))
        # The first optimizer's file comes last, and so marks the save as finished.
        for index, each in reversed(list(enumerate(optimizers))):
            state_files.write(each, Path(saved, saves.accelerates_optimizer(index)), group)
        return saved

    def load_state(
        self,
        input_dir: str | None = None,
        load_kwargs: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        project, group = self.project_configuration, self.shardq8.group
        group.meet("accelerator.load_state")
        weights_only = (load_kwargs or {}).get("weights_only", True)
        if input_dir is not None:
            saves.finish(Path(input_dir).expanduser(), group, self.is_local_main_process)
        elif project.automatic_checkpoint_naming:
            input_dir = saves.newest_numbered(project, group)

        if self.shardq8.shards_weights:
            kwargs["map_location"] = "cpu"  # where each rank takes its rows from the mapped file

        def before_loading(models: list[Any], input_dir: str) -> None:
            for index, model in enumerate(models):
                if whole_weights.is_sharded(model):
                    models[index] = whole_weights.LoadTarget(model)
            for index, each in enumerate(optimizers):
                path = Path(input_dir, saves.accelerates_optimizer(index))
                loads.enter_context(state_files.loading(each, path, group, weights_only))
            loads.enter_context(group.together())  # for the files that Accelerate reads next

        with (
            restoring.undoing(self._copies()),
            contextlib.ExitStack() as loads,
            transformers_private.optimizers_hidden(self) as optimizers,
            self.register_load_state_pre_hook(before_loading),
        ):
            super().load_state(input_dir, load_kwargs, **kwargs)

    def _copies(self) -> list[restoring.Undo | restoring.AttributesUndo]:
        """Copies what Accelerate will load into, since any later file may turn out not to fit."""
        schedulers = [each.scheduler for each in transformers_private.prepared_schedulers(self)]
        models = map(restoring.Undo, transformers_private.prepared_models(self))
        return [*models, restoring.AttributesUndo(*schedulers, self.scaler)]

    def free_memory(self, *objects: Any) -> Any:
        self.shardq8.wrappers.clear()  # one that the user still holds goes on working, as DDP does
        return super().free_memory(*objects)


def _engine_for(optimizer: Optimizer, wrappers: Sequence[nn.Module]) -> ModelEngine:
    """Returns the engine of the optimizer's prepared model, or a joint one for several models."""
    found = [each for each in engines_with(params_of(optimizer)) if each.wrapper in wrappers]
    found.sort(key=lambda each: wrappers.index(each.wrapper))
    if not found:
        raise ValueError(
            "This optimizer's parameters are in no model that has been prepared for training. "
            "Prepare the model first, or both at once: accelerator.prepare(model, optimizer)."
        )
    if isinstance(earlier := engine_of(optimizer), JointEngine) and earlier.engines == found:
        return earlier
    return found[0] if len(found) == 1 else JointEngine(found)
