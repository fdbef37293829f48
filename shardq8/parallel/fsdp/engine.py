"""Stage 3, from set-up to the step. A rank holds some rows of each weight, and their state.

The engine's methods follow a job in order. They leave the details to these modules:

sharding.py   cuts the parameters into rows, and groups them into units that are gathered together
calls.py      gives a unit's modules whole weights for one call, and again in backward
backward.py   reduces each unit's gradients as soon as it has them all
itinerary.py  makes sure before each collective that every rank is about to issue it
operations.py makes a sharded tensor act as the whole one, everywhere else
"""

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from shardq8._compat import fsdp_private, torch_private
from shardq8.codecs import Codec
from shardq8.comm import connections
from shardq8.comm.group import Group
from shardq8.comm.hybrid import Groups
from shardq8.config import Config
from shardq8.optim.convert import check_codec, select_all
from shardq8.optim.engine import Engine
from shardq8.optim.optimizer import Optimizer8bit
from shardq8.optim.placement import dtensor
from shardq8.optim.shard_set import ShardSet, shard_set_of
from shardq8.optim.update.updater import Updater
from shardq8.optim.wrapping import with_inner
from shardq8.parallel import host, meta_init, unconverted
from shardq8.parallel.blocks import checked_blocks
from shardq8.parallel.engine import ModelEngine, engine_of, engines_with, require_optimizer
from shardq8.parallel.fsdp import optimizers, sharding
from shardq8.parallel.fsdp.backward import Backward, MaxNorm
from shardq8.parallel.fsdp.calls import Call
from shardq8.parallel.fsdp.gathering import Gatherer
from shardq8.parallel.fsdp.rows import RowSplit
from shardq8.parallel.fsdp.tensors import Sharded, owner_of
from shardq8.parallel.fsdp.units import Unit, Weight
from shardq8.parallel.wrappers import WithoutDdp
from shardq8.parallel.zero1.engine import SHARDED_WITHOUT_AN_ENGINE, Zero1Engine


class FsdpEngine(ModelEngine):
    """A model stays sharded for good, so its engine lasts as long as the model does."""

    stage = 3
    shards_weights = True
    sharded = "shardq8 shards only the state that has a weight's shape, and quantizes none"

    # 1. Set-up: the model is sharded, and its modules get hooks.

    @classmethod
    def device_for(cls, module: nn.Module, config: Config, group: Group) -> torch.device:
        return sharding.device_for(module, config, group)

    @classmethod
    def check(
        cls, module: nn.Module, config: Config, group: Group, given: Sequence[Optimizer]
    ) -> None:
        """The optimizers are checked this early since the model cannot be made whole again."""
        device = cls.device_for(module, config, group)
        if isinstance(earlier := engine_of(module), FsdpEngine):
            if config.streams_through(device) != bool(earlier.split.bus):
                raise ValueError(
                    'offload="all" must be the same as when this model was first sharded. To '
                    "change it, save a checkpoint and load that into a new model."
                )
            return
        if any(map(dtensor.is_stage_3, module.parameters())) and any(
            each.group.size > 1 for each in engines_with(module.modules())
        ):
            raise ValueError(SHARDED_WITHOUT_AN_ENGINE)
        select_all(module, config.fp32_state if given else ())
        members = dict.fromkeys(module.parameters())
        for each in given:
            require_optimizer(each)
            if isinstance(each, Optimizer8bit) and shard_set_of(each).engine.ranks > 1:
                raise RuntimeError(
                    "This optimizer is sharded already, and cannot change to stage 3. Call "
                    "shardq8.save, shard a new model and optimizer, and shardq8.load into those."
                )
            if unconverted.reason(each, module, members) is None:
                check_codec(each, config.optimizer_options)
            elif group.size > 1:
                optimizers.require_runnable(each, module)
        if config.shard_size == 1 and group.size > 1:
            raise ValueError("With shard_size=1 stage 3 would shard nothing. Use stage=1.")
        checked_blocks(module, config.blocks)
        meta_init.FirstValues(module)
        if config.offloads_all:
            size = sum(host.bytes_for(module, config, config.shard_size or group.size))
            host.require_memory(size, group.size)

    @classmethod
    def create(cls, module: nn.Module, config: Config, groups: Groups) -> ModelEngine:
        device = cls.device_for(module, config, groups.world)
        if config.offloads_all:
            host.use_share_of_cores(groups.world.size)
        if (earlier := engine_of(module)) is not None:
            earlier.module, earlier.config = module, config  # it may have been compiled anew
            return earlier
        if not config.keeps_rows(groups.world.size == 1, device):
            meta_init.FirstValues(module).fill_all(device)
            engine = Zero1Engine(module.to(device), config, groups)
            engine.inputs_to = None if device.type == "cpu" else device
            return engine
        return cls(module, config, groups)

    def __init__(self, module: nn.Module, config: Config, groups: Groups) -> None:
        self.device = self.device_for(module, config, groups.world)
        if self.device.type != "cpu":
            torch.accelerator.set_device_index(self.device.index)  # FSDP2 uses the current one
        pinned, _ = host.bytes_for(module, config, groups.shard_group.size)
        self.split = RowSplit(groups, self.device, pinned * config.streams_through(self.device))
        self._gatherer = Gatherer(self.split)
        self.backward = Backward(self._gatherer)
        self._sharding = sharding.Sharding(module, self._gatherer, self.backward)
        self._handles: dict[nn.Module, list[Any]] = {}
        self._open_blocks: list[tuple[nn.Module, Call | None]] = []
        self._opener: int | None = None
        """The id of the outermost running module in no block, for which the root is gathered."""
        self._opener_depth = self._root_keepers = 0
        self._loans = 0
        """How many blocks of `gathered` are open."""
        self.resized: list[Weight] = []
        with torch.inference_mode(False):
            self._sharding.shard(checked_blocks(module, config.blocks), config.shares_buffers)
        super().__init__(module, config, groups)
        self._hook_modules()

    def _hook_modules(self) -> None:
        blocks, root = self._sharding.blocks, self.backward.root
        in_root = {weight.param for weight in root.weights} if root else set()
        for module in self.module.modules():
            has_root_weights = any(param in in_root for param in module.parameters())
            can_generate = hasattr(type(module), "generate")
            if module in blocks or module is self.module or has_root_weights or can_generate:
                self._hook(module)
            is_embedding = isinstance(module, nn.Embedding | nn.EmbeddingBag)
            if is_embedding and module.max_norm is not None and (weight := owner_of(module.weight)):
                self.backward.max_norms.append(limit := MaxNorm(module, weight))  # type: ignore[arg-type]
                module.register_forward_pre_hook(_Hook(limit.note_lookup), with_kwargs=True)

    def _hook(self, module: nn.Module) -> None:
        is_block = module in self._sharding.blocks
        enter = _Hook(self._enter_block if is_block else self._enter)
        leave = _Hook(self._leave_block if is_block else self._leave)
        self._handles[module] = [
            module.register_forward_pre_hook(enter, prepend=True),
            module.register_forward_hook(leave, always_call=True),
        ]
        if inspect.isfunction(getattr(type(module), "generate", None)):
            vars(module).setdefault("generate", _Generate(module, self))

    def _new_wrapper(self) -> nn.Module:
        """Begins each job that the model runs, such as each `fit`."""
        self.split.ranks_may_differ = bool(self.config.ddp_options.get("find_unused_parameters"))
        self.resized = []
        self.split.itinerary.expect_nothing()
        with torch.inference_mode(False):
            self._sharding.move_the_rest()  # what has been added or moved since the last job
            self._follow_model()
        return Stage3Model(self)

    @property
    def description(self) -> str:
        threads = f"{(count := torch.get_num_threads())} thread{'s' * (count > 1)}"
        on_the_host = f", on the host with {threads}" * self.config.offloads_all
        return f"{super().description}, with {len(self._sharding.blocks)} blocks{on_the_host}"

    def _follow_model(self) -> None:
        if not self._loans:
            self._sharding.follow_model()

    # 2. The optimizers take the sharded parameters.

    def prepare(self, optimizer: Optimizer) -> None:
        for each in reversed(with_inner(optimizer)):  # a wrapper may share its inner one's groups
            optimizers.use_sharded_parameters(each)

    def register(self, shard_set: ShardSet, earlier: Engine) -> None:
        super().register(shard_set, earlier)
        if shard_set.needs_matrices:  # Muon's matrices go by all-to-all
            connections.open_pairs(self.shard_group)

    def check_unconverted(self, optimizer: Optimizer) -> None:
        optimizers.require_runnable(optimizer, self.module)

    def leave_whole(self, optimizer: Optimizer) -> None:
        """Hooks the step of an optimizer that runs its own code on the sharded tensors."""
        for each in with_inner(optimizer):
            if isinstance(each, Optimizer8bit):  # inside a wrapper, such as Lookahead
                if all(map(self.synchronised().__contains__, unconverted.params_of(each))):
                    self.adopt(shard_set_of(each))
            elif each not in self.unconverted and fsdp_private.takes_hooks(each):
                optimizers.shard_state(each)
                each.register_step_pre_hook(self._before_unconverted_step)
                each.register_step_post_hook(self._after_unconverted_step)
                super().leave_whole(each)
        super().leave_whole(optimizer)

    def has_any(self, members: set[Any]) -> bool:
        params = (each for each in members if isinstance(each, Tensor))
        return super().has_any(members) or any(map(self.has_replaced, params))

    def admit(self, codecs: Mapping[Tensor, Codec], undivided: bool) -> None:
        self.require_members(codecs)

    def require_members(self, params: Iterable[Tensor]) -> None:
        """A layer that has left the model may stay in the optimizer, and gets no gradient."""
        super().require_members(param for param in params if not self.has_replaced(param))

    def copies_of(self, param: Tensor) -> tuple[int, int]:
        world = self.split.world
        return super().copies_of(param) if isinstance(param, Sharded) else (world.rank, world.size)

    def synchronised(self) -> dict[Tensor, str]:
        named = super().synchronised().items()
        return {self.parameter_for(param): name for param, name in named}

    def has_replaced(self, param: Tensor) -> bool:
        return (owner := owner_of(param)) is not None and owner.split is self.split

    # 3. Forward: a block is gathered for its own call, and the root unit for the outermost one.

    @contextmanager
    def running(self) -> Iterator[None]:
        """Surrounds a call of the whole model, or a step of Lightning's."""
        try:
            with self.keeping_root():
                yield
        except torch.OutOfMemoryError:
            # Users catch this and go on. The ranks that did not run out would wait for ever.
            self.split.announce("a forward pass that runs out of memory")
            raise
        except RuntimeError as error:
            if "support saved tensor hooks" not in str(error):
                raise
            raise RuntimeError(
                "At stage 3, torch.func cannot differentiate inside a block. Pass blocks=... "
                "without the module that does that, or use torch.autograd.grad there."
            ) from error

    @contextmanager
    def keeping_root(self) -> Iterator[None]:
        """Inside, the weights that are in no block are gathered only once."""
        depth, was_open = len(self._open_blocks), self._opener is not None
        self._root_keepers += 1
        try:
            yield
        finally:
            self._root_keepers -= 1
            # torch runs no hook for a KeyboardInterrupt.
            while len(self._open_blocks) > depth:
                self._leave_block(self._open_blocks[-1][0], None, None)
            if not was_open:
                self._close_root()

    # torch.compile traces these two, and finds nothing to do inside a running model. It would fail
    # if it came to a module that it is tracing by a second way, so they compare ids.
    def _enter(self, module: nn.Module, _: Any) -> None:
        if self._opener is None or self._opener == id(module):
            self._enter_opener(module)

    def _leave(self, module: nn.Module, *_: Any) -> None:
        if self._opener == id(module):
            self._leave_opener()

    @torch_private.eager
    def _enter_opener(self, module: nn.Module) -> None:
        if self._opener is None:
            self._begin_if_outermost()
            if (root := self.backward.root) is not None and _can_gather(root):
                Call(root, self._gatherer, self.backward)
            self._opener = id(module)
        self._opener_depth += 1

    def _begin_if_outermost(self) -> None:
        if self._opener is None and not self._open_blocks and not torch_private.in_backward():
            self.backward.recover()
            self.split.may_be_written = True
            self._follow_model()

    @torch_private.eager
    def _enter_block(self, module: nn.Module, _: Any) -> None:
        if (call := self._open_block(module)) is not None:
            call.save_weights_by_name()

    def _open_block(self, module: nn.Module) -> Call | None:
        self._begin_if_outermost()
        unit, call = self._sharding.blocks[module], None
        if _can_gather(unit):
            enclosing = [self._sharding.blocks[each] for each, _ in self._open_blocks]
            if torch_private.in_backward():  # a recomputation, whose backward pass comes next
                self.backward.begin()
                self._gatherer.hold_for_backward([*enclosing, unit])
            call = Call(unit, self._gatherer, self.backward, enclosing)
        self._open_blocks.append((module, call))
        return call

    @torch_private.eager
    def _leave_block(self, module: nn.Module, _: Any, output: Any) -> Any:
        if not self._open_blocks or self._open_blocks[-1][0] is not module:
            return None  # gathering it has raised
        if (call := self._open_blocks.pop()[1]) is not None:
            call.stop_saving_by_name()
            output = call.linked(output) if torch.is_grad_enabled() else output
            call.close()
            if not torch_private.in_backward():
                call.unit.wholes = None
        self._end_if_outermost()
        return output

    @torch_private.eager
    def _leave_opener(self) -> None:
        self._opener_depth -= 1
        if not self._opener_depth:
            self._close_root()

    def _close_root(self) -> None:
        """Puts the root's sharded parameters back, even into a module that is still running."""
        self._opener, self._opener_depth = None, 0
        if (root := self.backward.root) is not None:
            root.close_calls()
            # Autograd holds what backward needs anyway, and further passes then share that copy.
            if not (self._root_keepers or torch.is_grad_enabled()):
                root.wholes = None
        self._end_if_outermost()

    def _end_if_outermost(self) -> None:
        if self._opener is None and not self._open_blocks:
            self.split.streams.free_last_gather()
            if not torch_private.in_backward():
                self.split.wait_for_copies()

    def uneven(self, description: str) -> AbstractContextManager[None]:
        """Inside, the ranks may run different blocks, and more or fewer of them."""
        return self.split.itinerary.serving_afterwards(description)

    def serve_the_others(self, description: str) -> None:
        """Takes part in the other ranks' gathers until all have come here."""
        self.split.itinerary.serve_until_all_are_here(description, depth=0)

    # 4. Backward is driven by autograd. For each block it calls `Call.wholes_in_backward`, which
    # gathers the block again, and then `Backward.take_or_expect`, which starts its reduce-scatter.
    # `Backward._end` reduces the root unit, and leaves each parameter its rows of the gradient.

    @contextmanager
    def recomputing(self, block: nn.Module) -> Iterator[None]:
        """Gives the block its whole weights again, since its hooks do not run a second time."""
        if block in self._sharding.blocks:
            self._open_block(block)
        try:
            yield
        finally:
            self._leave_block(block, None, None)

    def parameter_for(self, weight: Tensor) -> Tensor:
        return owner.param if (owner := owner_of(weight)) else weight

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        backward = self.backward
        # Whole gradients would not fit on the GPU of a model that is offloaded.
        before, syncs = backward.syncs, self.split.bus is not None
        backward.syncs = backward.forward_synced = syncs
        try:
            yield
        finally:
            backward.syncs = before

    # 5. The step updates this rank's rows. Nothing is sent until the next forward pass.

    def require_ready(self) -> None:
        super().require_ready()
        if self._loans:
            raise RuntimeError(
                "optimizer.step() was called inside shardq8.gathered, whose whole weights are "
                "copies. At stage 3, train outside that block."
            )
        if self.resized:
            raise RuntimeError(
                f"{self.resized[0].name} was resized inside shardq8.gathered, which at stage 3 "
                "makes it a new parameter. Make a new optimizer, and call shardq8.shard again."
            )
        self._reshard()
        if self.backward.has_unreduced():
            raise RuntimeError(
                "At stage 3, these gradients have not been reduced over the ranks, since they come "
                "from inside no_sync() or shardq8.gathered. Run the last backward pass outside."
            )

    def step(self, updater: Updater) -> None:
        self._gatherer.after_backward()
        self.split.wait_for_copies()
        super().step(updater)
        self._after_step()

    def _before_unconverted_step(self, _: Optimizer, args: Any, kwargs: Any) -> None:
        """Checks as for a step of ours, unless a closure has yet to make the gradients."""
        if not any(map(callable, (*args[1:], *kwargs.values()))):
            self.require_ready()
            self._gatherer.after_backward()

    def _after_unconverted_step(self, optimizer: Optimizer, *_: object) -> None:
        """Lets autograd see the step, which has written to the parameters' rows."""
        params = unconverted.params_of(optimizer)
        torch.autograd.graph.increment_version([p for p in params if p.grad is not None])
        self._reshard()
        self._after_step()

    def _after_step(self) -> None:
        self.split.steps, self.split.may_be_written = self.split.steps + 1, True
        self.split.itinerary.end_cycle()

    def release(self) -> None:
        self._reshard()
        self.split.itinerary.expect_nothing()
        super().release()

    def _reshard(self) -> None:
        """Leaves only sharded parameters in the modules, and keeps no gathered weights."""
        self.backward.recover()
        self._close_root()
        for unit in self._sharding.units:
            unit.close_calls()
            unit.wholes = None

    # 6. Between passes, `shardq8.gathered` may lend the user whole parameters (lending.py).

    @contextmanager
    def without_hooks(self, module: nn.Module) -> Iterator[None]:
        """Inside, the module is the user's own again, and can be copied and pickled."""
        self._reshard()
        self._follow_model()
        hooked = [each for each in module.modules() if each in self._handles]
        for each in hooked:
            for handle in self._handles.pop(each):
                handle.remove()
            if isinstance(vars(each).get("generate"), _Generate):
                del vars(each)["generate"]
        self._loans += 1
        try:
            yield
        finally:
            self._loans -= 1
            self._reshard()
            for each in hooked:
                self._hook(each)


def _can_gather(unit: Unit) -> bool:
    """Whether the unit can be gathered as one. If not, each weight is gathered where it is used."""
    return unit.call is None and unit.is_on_device and not fsdp_private.in_func_transform()


class Stage3Model(WithoutDdp):
    def __init__(self, engine: FsdpEngine) -> None:
        inputs_to = None if engine.device.type == "cpu" else engine.device
        super().__init__(
            engine.module, engine.group, inputs_to, engine.config.shares_buffers_each_pass
        )
        self._engine = engine

    @torch_private.eager
    def _before_forward(self) -> None:
        backward = self._engine.backward
        if torch.is_grad_enabled():
            backward.forward_synced = backward.syncs
        self._share_buffers(backward.syncs)

    def _broadcast(self, named: Iterator[tuple[str, torch.Tensor]]) -> None:
        if buffers := list(named):
            self._engine.split.announce("the model's forward pass")
            super()._broadcast(iter(buffers))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        self._before_forward()
        with self._engine.running():
            return super().forward(*args, **kwargs)

    def no_sync(self) -> Any:
        """Backward passes inside keep whole local gradients: fewer bytes sent, more held."""
        return self._engine.no_sync()

    def __getstate__(self) -> NoReturn:
        raise RuntimeError(
            "A stage 3 model cannot be copied or pickled. Copy its .module, which gives a sharded "
            "copy, or a whole one inside `with shardq8.gathered(model):`."
        )


class _Hook:
    """One of the engine's methods as a module's hook. A copy of the module gets an idle one."""

    def __init__(self, method: Callable[..., Any]) -> None:
        self._method = method

    def __call__(self, *args: Any) -> Any:
        return self._method(*args)

    def __reduce__(self) -> Any:
        return functools.partial, (_idle_hook,)


def _idle_hook(*_: Any) -> None:
    """A deep copy needs no hooks, since each of its weights is gathered where it is used."""


class _Generate:
    """Stands in for a module's `generate`, which may take more passes on some ranks than others."""

    def __init__(self, module: Any, engine: FsdpEngine) -> None:
        functools.update_wrapper(self, module.generate)
        self._module, self._generate, self._engine = module, module.generate, engine

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self._engine.keeping_root(), self._engine.uneven("generate()"):
            return self._generate(*args, **kwargs)

    def __reduce__(self) -> Any:
        return functools.partial, (type(self._module).generate, self._module)
