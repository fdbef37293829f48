"""Every use of an underscored torch API, so that a new torch release is checked in one place.

Nothing here looks a name up at import. Where a rename would raise nothing, as with an attribute
that we set or that may be absent, tests/test_private_names.py fails instead.
"""

import functools
import sys
import traceback
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from shardq8._compat.library import Library

_Function = TypeVar("_Function", bound=Callable[..., Any])
_torch = Library("torch")
needed_for = _torch.needed_for

disabled_torch_function: Any = nn.Parameter.__torch_function__
UNSCALE_OP = "_amp_foreach_non_finite_check_and_unscale_"
FLATTEN_RNN_OP = "_cudnn_rnn_flatten_weight"


def eager(function: _Function) -> _Function:
    """Keeps torch.compile out. The public decorator does too, but imports the compiler at once."""
    return cast(_Function, getattr(torch, "_disable_dynamo", torch.compiler.disable)(function))


@needed_for("Muon")
def newton_schulz(direction: Tensor, *settings: Any) -> Tensor:
    return _module_of(torch.optim.Muon)._zeropower_via_newtonschulz(direction, *settings)


@needed_for("Muon")
def muon_learning_rate(lr: float, adjustment: str | None, shape: torch.Size) -> float:
    return _module_of(torch.optim.Muon)._adjust_lr(lr, adjustment, shape)


def _module_of(cls: type) -> Any:
    """Finds where a class is defined, although torch.optim rewrites its `__module__`."""
    return sys.modules[cls.__init__.__module__]  # type: ignore[misc]


# The functions without `needed_for` run for every gradient, where its wrapper would cost as much as
# they do. `require_for_buckets` checks their names once.


def require_for_buckets() -> None:
    names = "_AutoDispatchBelowADInplaceOrView", "_accelerator_getStream", "_current_graph_task_id"
    _torch.require(torch._C, *names, feature="stages 1 and 2")
    _torch.require(Tensor, "_make_wrapper_subclass", "_is_zerotensor", feature="stages 1 and 2")


def below_autograd() -> AbstractContextManager[Any]:
    return torch._C._AutoDispatchBelowADInplaceOrView()


def current_stream(device_index: int) -> torch.Stream:
    return torch._C._accelerator_getStream(device_index)


@needed_for("overlap_step")
def without_overrides() -> AbstractContextManager[Any]:
    """Inside, torch's functions take a subclass for a plain tensor."""
    return torch._C.DisableTorchFunctionSubclass()


@needed_for("overlap_step")
def forbid_access(tensor: Tensor, message: str) -> None:
    """Frees the tensor's memory, and has any read of it raise. Only CUDA builds can do this."""
    torch._C._set_storage_data_ptr_access_error_msg(tensor.untyped_storage()._cdata, message)


def script_callables() -> list[Any]:
    """Returns the classes of TorchScript's functions and methods, if this torch still has it."""
    return list(filter(None, map(vars(torch._C).get, ("ScriptFunction", "ScriptMethod"))))


@needed_for("overlap_step")
def shares_memory(tensor: Tensor) -> bool:
    """Whether any other tensor or process has the same storage."""
    storage = tensor.untyped_storage()
    holders = torch._C._storage_Use_Count(storage._cdata)
    return holders > 2 or (tensor.is_cpu and storage.is_shared())  # `storage` is the second


@needed_for("sharding")
def foreach_copy_(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    torch._foreach_copy_(list(targets), list(sources))


@needed_for("stage 2")
def foreach_add_(targets: Sequence[Tensor], terms: Sequence[Tensor]) -> None:
    torch._foreach_add_(list(targets), list(terms))


@needed_for("stage 2")
def foreach_div(tensors: Sequence[Tensor], divisor: int) -> list[Tensor]:
    return list(torch._foreach_div(list(tensors), divisor))


@needed_for("scaling sharded gradients")
def foreach_mul_(tensors: list[Tensor], factor: Any) -> None:
    torch._foreach_mul_(tensors, factor)


@needed_for("the norms of gradients")
def each_norm(tensors: Sequence[Tensor], order: float = 2.0) -> Sequence[Tensor]:
    """Returns the norm of each tensor, in fp32."""
    return torch._foreach_norm(list(tensors), order, dtype=torch.float32)


@needed_for("clipping sharded gradients")
def foreach_clamp_(tensors: list[Tensor], bound: float) -> None:
    torch._foreach_clamp_min_(tensors, -bound)
    torch._foreach_clamp_max_(tensors, bound)


@functools.cache
@needed_for("clipping sharded gradients")
def allow_foreach(cls: type[Tensor]) -> None:
    """torch's clipping then passes such tensors in lists, as it does DTensors."""
    torch.utils._foreach_utils._foreach_supported_types.append(cls)


def tensor_without_storage(cls: Any, like: Tensor, dtype: torch.dtype) -> Any:
    # By position, since torch takes longer over keywords than over the tensor.
    return Tensor._make_wrapper_subclass(
        cls, like.shape, like.stride(), None, None, dtype, torch.strided, like.device
    )


@needed_for("an optimizer's step")
def test_of_likeness(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """Returns a test of whether other, distinct tensors have these shapes, strides and types."""
    fixed: dict[str, Any] = {"dynamic_dims_sizes": None, "dynamic_dims_strides": None}
    return torch._C._dynamo.guards.TensorGuards(*tensors, **fixed).check


@needed_for("an optimizer's step")
def is_unwritten_zero(tensor: Tensor) -> bool:
    return tensor._is_zerotensor()


def with_memory(tensor: Tensor) -> Tensor:
    """Autograd makes zeros that have no memory, and views whose memory has the opposite sign."""
    if tensor._is_zerotensor():
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    return tensor.resolve_neg() if tensor.is_neg() else tensor


def in_backward() -> bool:
    return backward_id() != -1


def backward_id() -> int:
    return torch._C._current_graph_task_id()


@needed_for("stage 2")
def will_get_gradient(param: Tensor) -> bool:
    """Whether the running pass of autograd reaches it. Passes nested in that do not count."""
    return torch._C._will_engine_execute_node(torch.autograd.graph.get_gradient_edge(param).node)


@needed_for("stage 2")
def _enclosing_node() -> Any:
    return torch._C._current_autograd_node()


@needed_for("stage 2")
def after_backward(callback: Callable[[], None]) -> None:
    """Calls back at the end of the outermost running backward pass."""

    def at_end_of_task() -> None:
        # Reentrant checkpointing runs a backward pass inside a node of another.
        enclosing = _enclosing_node()
        if enclosing is None:
            callback()
            return

        def try_again(*_: Any) -> None:
            handle.remove()
            after_backward(callback)

        handle = enclosing.register_hook(try_again)

    torch.autograd.Variable._execution_engine.queue_callback(at_end_of_task)


def hooks(optimizer: Optimizer, kind: str) -> Iterable[Callable[..., Any]]:
    """`kind` is "state_dict" or "load_state_dict", then "_pre" or "_post"."""
    name = f"_optimizer_{kind}_hooks"
    _torch.require(optimizer, name, feature="an optimizer's state dict")
    return getattr(optimizer, name).values()


def divert_inherited_step(cls: Any, step: Callable[[Any], None]) -> None:
    """Makes a `step` that was taken from torch's optimizer before its conversion run ours.

    That method asks `_init_group` to list each group's tensors, and gets none to step.
    """

    def init_group(self: Any, group: dict[str, Any], *_: Any, **__: Any) -> Any:
        if group is self.param_groups[0]:
            step(self)
        # No tensor is sparse or complex. Adagrad alone asks for both.
        return (False, False) if "lr_decay" in group else False

    cls._init_group = init_group


@needed_for("convert")
def install_step_hooks(optimizer: Optimizer) -> None:
    optimizer._patch_step_function()


def reports_to_schedulers(step: _Function) -> _Function:
    """Marks a step that calls `note_step`, so that schedulers do not wrap it."""
    step._wrapped_by_lr_sched = True  # type: ignore[attr-defined]
    return step


def note_step(optimizer: Optimizer) -> None:
    optimizer._opt_called = True  # type: ignore[attr-defined]


def is_scheduler_wrapper(step: object) -> bool:
    return hasattr(step, "_wrapped_by_lr_sched")


@needed_for("seeing that a tensor has changed")
def version(tensor: Tensor) -> int:
    """Returns a number that rises with every change in place."""
    if type(tensor) is Tensor:
        return tensor._version
    # FSDP2 accumulates into the local shard, behind the DTensor's back.
    return tensor._version + getattr(tensor, "_local_tensor", tensor)._version


@needed_for("DTensors")
def local_shard(dtensor: Any) -> Tensor:
    """Returns what `to_local` does, without making a new view on each call."""
    return dtensor._local_tensor


@needed_for("DTensors")
def shard_offsets(dtensor: Any) -> tuple[int, ...]:
    """Returns where the local shard begins, as torch.distributed.checkpoint computes it."""
    (chunk,) = dtensor.__create_chunk_list__()
    return tuple(chunk.offsets)


def called_by_dcp() -> bool:
    """Whether the caller is `get_state_dict` or its kin, which step only to make state.

    Their zero gradients at lr 0 are no proof: a warm-up starts at lr 0, and a shard's may all be 0.
    """
    return any(
        frame.f_globals.get("__name__") == "torch.distributed.checkpoint.state_dict"
        for frame, _ in traceback.walk_stack(None)
    )


def unscale_in_step(optimizer: Optimizer) -> None:
    """Has GradScaler set `grad_scale` and `found_inf` on the optimizer, and always step it."""
    optimizer._step_supports_amp_scaling = True  # type: ignore[attr-defined]


def leave_unscaling_to_the_scaler(optimizer: Optimizer) -> None:
    vars(optimizer).pop("_step_supports_amp_scaling", None)


def uncompiled(module: nn.Module) -> nn.Module:
    return getattr(module, "_orig_mod", module)


@needed_for("activation_checkpointing")
def buffers_in(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def names_ignored_by_ddp(module: nn.Module) -> set[str]:
    return set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))


@needed_for("device_ids")
def moved_as_by_ddp(inputs: Any, device: torch.device) -> Any:
    return dist.utils._recursive_to(inputs, device, use_side_stream_for_tensor_copies=False)[0]


@needed_for("parameters that change at stage 1")
def remove_ddp_hooks(model: DistributedDataParallel) -> None:
    model._remove_autograd_hooks()


@needed_for("resuming at stage 1")
def fix_ddp_buckets_in_order(model: DistributedDataParallel) -> None:
    """Fills DDP's buckets as after a pass whose gradients came in its parameters' order."""
    _torch.require(
        DistributedDataParallel, "_build_params_for_reducer", feature="resuming at stage 1"
    )
    model.reducer._push_all_rebuilt_params()
    model.reducer._rebuild_buckets()


@needed_for("sharding")
def default_store() -> dist.Store:
    return dist.distributed_c10d._get_default_store()


def module_versions(state_dict: Any) -> dict[str, Any]:
    """Returns each module's version, by which its `load_state_dict` upgrades old weights."""
    return getattr(state_dict, "_metadata", {})


def came_from_fsdp(state_dict: Any) -> bool:
    """FSDP1 takes its wrapper out of the weights' names, but leaves it in the versions' names."""
    return any("_fsdp_wrapped_module" in str(name) for name in module_versions(state_dict))


def set_module_versions(state_dict: Any, versions: dict[str, Any]) -> None:
    state_dict._metadata = versions
