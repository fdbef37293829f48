"""Stage 3: FSDP2 shards the weights and the gradients, and the state lies beside each shard."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from shardq8 import _torch_private
from shardq8.codecs import Codec
from shardq8.comm.hybrid import Groups
from shardq8.distributed import meta
from shardq8.distributed.broadcast import BROADCAST_BYTES, broadcast_tensors
from shardq8.distributed.fsdp.blocks import find_blocks, inner_first
from shardq8.distributed.model_layout import ModelLayout
from shardq8.optim.base import Optimizer8bit
from shardq8.optim.convert import Selector
from shardq8.optim.core import core_of
from shardq8.placement import dtensor
from shardq8.state import fitting, param_state, schema

_ATTRIBUTE = "_shardq8_layout"


class _Root(nn.Module):
    """FSDP2's outermost unit.

    The user's module cannot be that. Lightning runs a training step as the module's forward, the
    step calls the module again, and FSDP2 would then reduce some gradients too soon.
    """

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)


class FsdpLayout(ModelLayout):
    """A model stays sharded for good, so this lasts as long as the model does."""

    stage = 3

    def __init__(
        self,
        module: nn.Module,
        groups: Groups,
        device: torch.device,
        blocks: Sequence[nn.Module],
        shares_buffers: bool,
    ) -> None:
        from torch.distributed.fsdp import fully_shard  # it is slow to import

        root: Any = _Root(module)
        self.root = root
        self.device, self.blocks, self._is_inside = device, len(blocks), False
        self._sharded: Any = WeakIdKeyDictionary()
        """By the parameter that it replaced."""
        if device.type != "cpu":
            torch.accelerator.set_device_index(device.index)  # FSDP2 computes on the current one
        mesh, ways = _mesh(groups, device), meta.initialisers(module)
        for unit in (*blocks, self.root):
            meta.materialise(inner_first(unit), ways, device)
            whole = {n: p for n, p in unit.named_parameters() if not dtensor.is_dtensor(p)}
            for param in whole.values():
                param.data = param.data.contiguous()
            broadcast_tensors(whole.values(), groups.world, BROADCAST_BYTES)
            # The root too is sharded between passes, where users and callbacks see the parameters.
            fully_shard(unit, mesh=mesh, reshard_after_forward=True)
            for name, param in whole.items():
                self._sharded[param] = unit.get_parameter(name)
                param.data, param.grad = param.data.new_empty(0), None  # an optimizer may hold it
        if finds_unused_parameters():
            # Or ranks that use different parameters would add up gradients that do not match.
            root.set_reduce_scatter_unused_params(True)
        broadcast_tensors(module.buffers() if shares_buffers else (), groups.world, BROADCAST_BYTES)
        super().__init__(module, groups)
        # A deep copy would otherwise reach a block first, and fail one of FSDP2's assertions.
        vars(module).update({_ATTRIBUTE: self, "__deepcopy__": lambda _: self.__reduce__()})
        module.forward = _routed(self, module.forward)
        _torch_private.keep_fsdp_informed_of_moves(module, self.root)

    @staticmethod
    def of(module: nn.Module) -> "FsdpLayout | None":
        return getattr(module, _ATTRIBUTE, None)

    def __reduce__(self) -> NoReturn:
        raise RuntimeError(
            "A stage 3 model holds only this rank's part of its weights, and cannot be copied or "
            "pickled. Save a checkpoint and load that, or use stage=2."
        )

    @property
    def description(self) -> str:
        return f"{super().description}, with {self.blocks} blocks"

    def run(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """With the weights that are in no block gathered."""
        if self._is_inside:
            return function(*args, **kwargs)
        self._is_inside = True
        try:
            return self.root(function, *args, **kwargs)
        finally:
            self._is_inside = False

    def has_replaced(self, param: Tensor) -> bool:
        return param in self._sharded

    def prepare(self, optimizer: Optimizer) -> None:
        """FSDP2 has replaced the parameters, and the optimizer may still hold the old ones."""
        moved = {}
        for group in optimizer.param_groups:
            for index, param in enumerate(group["params"]):
                if (sharded := self._sharded.get(param)) is not None:
                    moved[param] = group["params"][index] = sharded
        states = {moved[p]: optimizer.state.pop(p) for p in moved if p in optimizer.state}
        if not isinstance(optimizer, Optimizer8bit):
            optimizer.state.update(states)  # the conversion cuts it
            return
        core = core_of(optimizer)
        core.fp32_params = {moved.get(param, param) for param in core.fp32_params}
        for spec in core.plan().specs if states else ():
            held, param = states.get(spec.param, {}), spec.param
            if codec := held and param_state.codec_of(spec.rule, held):
                entry = param_state.stored_in(held) | {"codec": codec.name, "shape": param.shape}
                saved = schema.read_entry(entry, spec.rule, param.shape, param.numel(), param)
                others = param_state.others_in(spec.rule, held)
                optimizer.state[param] = fitting.restored(spec, saved, others)

    def admit(self, codecs: Mapping[Tensor, Codec], undivided: bool) -> None:
        self.require_members(codecs)


def finds_unused_parameters() -> bool:
    """Whether this torch's FSDP2 can."""
    from torch.distributed.fsdp import FSDPModule

    return hasattr(FSDPModule, "set_reduce_scatter_unused_params")


def checked_blocks(module: nn.Module, selectors: Sequence[Selector] | None) -> list[nn.Module]:
    """Refuses what FSDP2 would, while the model is still whole."""
    if _torch_private.names_ignored_by_ddp(module):
        raise ValueError("Stage 3 shards every parameter, and cannot ignore any. Use stage=2.")
    meta.initialisers(module)
    names = {param: name for name, param in module.named_parameters()}
    for param, name in names.items():
        if param.dim() == 0:
            raise ValueError(
                f"Stage 3 cannot shard the scalar parameter {name!r}. Give it the shape (1,), or "
                "use stage=2."
            )
    blocks = find_blocks(_torch_private.uncompiled(module), selectors)
    for unit in (*blocks, module):
        own = {param: names.pop(param) for param in unit.parameters() if param in names}
        _require_one_dtype((name, param) for param, name in own.items() if param.requires_grad)
    return blocks


def _require_one_dtype(named: Iterable[tuple[str, Tensor]]) -> None:
    kinds = {param.dtype: name for name, param in named}
    if len(kinds) > 1:
        (first, one), (second, other), *_ = kinds.items()
        raise ValueError(
            f"Stage 3 gathers {one!r} and {other!r} together, and they are {first} and {second}. "
            "Cast one, name its module in blocks=..., or use stage=2."
        )


def _routed(layout: FsdpLayout, forward: Callable[..., Any]) -> Callable[..., Any]:
    """So that the user's module can be called without our wrapper too."""
    return functools.wraps(forward)(lambda *args, **kwargs: layout.run(forward, *args, **kwargs))


def _mesh(groups: Groups, device: torch.device) -> Any:
    from torch.distributed.device_mesh import DeviceMesh

    world, shards, replicas = (each.handle or dist.group.WORLD for each in groups)
    assert world is not None
    if groups.replicas.size == 1:
        return DeviceMesh.from_group(world, device.type, mesh_dim_names=dtensor.OUR_MESH[1:])
    ranks = torch.tensor(dist.get_process_group_ranks(world), device="cpu")
    grid, both = ranks.view(-1, groups.shards.size), [replicas, shards]
    return DeviceMesh.from_group(both, device.type, grid, mesh_dim_names=dtensor.OUR_MESH)  # type: ignore[arg-type]
