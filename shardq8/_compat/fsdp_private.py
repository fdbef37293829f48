"""Every use of a private name of FSDP2, DTensor or autograd that stage 3 makes.

FSDP2 owns the streams, the buffers and the collectives. It shards a module of ours that holds one
unit's rows and is never called, so none of its hooks run, and the user's modules stay as they were.
"""

import functools
import weakref
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from shardq8._compat.library import Library

SavedTensorHooks = tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]]
_torch = Library("torch")
_needed = _torch.needed_for("stage 3")

# These are too hot for a wrapper. Nothing but stage 3 imports this module.
_torch.require(
    torch._C,
    *("DisableTorchFunctionSubclass", "_storage_address", "_has_storage"),
    *("_are_functorch_transforms_active", "_will_engine_execute_node"),
    *("_InferenceMode", "_set_grad_enabled", "_accelerator_getStream"),
    "_set_throw_on_mutable_data_ptr",
    feature="stage 3",
)
_torch.require(DTensor, "_local_tensor", "_spec", feature="stage 3")
without_overrides = torch._C.DisableTorchFunctionSubclass
storage_address, has_storage = torch._C._storage_address, torch._C._has_storage  # type: ignore[attr-defined]
GRAD: Any = Tensor.grad
in_func_transform = torch._C._are_functorch_transforms_active
current_stream = torch._C._accelerator_getStream
forbid_raw_memory = torch._C._set_throw_on_mutable_data_ptr
version: Callable[[Tensor], int] = attrgetter("_version")
parameters_in: Callable[[nn.Module], dict[str, Any]] = attrgetter("_parameters")
children_in: Callable[[nn.Module], dict[str, Any]] = attrgetter("_modules")
rows_in: Callable[[Any], Tensor] = attrgetter("_local_tensor")
shape_of: Callable[[Any], torch.Size] = attrgetter("_spec.tensor_meta.shape")
mesh_of: Callable[[Any], Any] = attrgetter("_spec.mesh")


class bookkeeping:
    """Inside, autograd records nothing, no subclass intercepts, and new tensors can be trained."""

    def __enter__(self) -> None:
        self._guards: list[Any] = [torch._C._InferenceMode(False), without_overrides()]
        if in_func_transform():
            self._guards.insert(0, _outside_transforms())
        for guard in self._guards:
            guard.__enter__()
        torch._C._set_grad_enabled(False)  # the guard of inference mode restores this too

    def __exit__(self, *_: object) -> None:
        for guard in reversed(self._guards):
            guard.__exit__(None, None, None)


@_needed
def _outside_transforms() -> AbstractContextManager[Any]:
    return torch._functorch.pyfunctorch.temporarily_clear_interpreter_stack()


@_needed
def can_hook_saved_tensors() -> bool:
    return torch._C._autograd._saved_tensors_hooks_is_enabled()  # type: ignore[attr-defined]


@_needed
def saved_tensor_hooks() -> SavedTensorHooks | None:
    """Returns those in force, such as activation checkpointing's."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def each_norm(tensors: list[Tensor], order: float, dtype: torch.dtype) -> list[Tensor]:
    return list(torch._foreach_norm(tensors, order, dtype=dtype))


@_needed
def update_flat_weights(rnn: Any, name: str, weight: Tensor) -> None:
    """Assigning the attribute would do this too, but takes only a leaf of autograd."""
    if name in rnn._flat_weights_names:
        index = rnn._flat_weights_names.index(name)
        rnn._flat_weights[index], rnn._flat_weight_refs[index] = weight, weakref.ref(weight)


def will_run(accumulator: Any) -> bool:
    """Whether the running backward pass is to add to this parameter's `grad`."""
    try:
        return torch._C._will_engine_execute_node(accumulator)
    except RuntimeError:  # autograd.grad is to return the gradient instead
        return False


def stored_grad(tensor: Tensor) -> Any:
    """Returns the gradient that torch holds, whatever a subclass would show in its place."""
    with without_overrides():
        return GRAD.__get__(tensor)


def store_grad(tensor: Tensor, grad: Tensor | None) -> None:
    with without_overrides():
        GRAD.__set__(tensor, grad)


def allow_any_gradient_dtype(param: Tensor) -> None:
    with without_overrides():
        param.grad_dtype = None


def is_view(tensor: Tensor) -> bool:
    return tensor._base is not None


def takes_hooks(optimizer: Any) -> bool:
    """Whether it ran Optimizer's constructor, which some wrappers of optimizers leave out."""
    return "_optimizer_step_pre_hooks" in vars(optimizer)


def gradient_hooks(param: Tensor) -> tuple[Any, Any]:
    """Returns the dicts of `register_hook` and `register_post_accumulate_grad_hook`, or None."""
    return param._backward_hooks, param._post_accumulate_grad_hooks


def new_dtensor(cls: Any, rows: Tensor, shape: torch.Size, mesh: Any, placements: Any) -> Any:
    """Unlike `from_local`, it leaves rows that are on the host where they are."""
    strides = torch.empty(shape, device="meta").stride()
    outline = torch.empty(rows.shape, dtype=rows.dtype, device="meta")
    spec = DTensor.from_local(outline, mesh, placements, shape=shape, stride=strides)._spec
    return cls(rows, spec, requires_grad=False)


def dtensor_like(cls: Any, rows: Tensor, like: Any) -> Any:
    spec = like._spec
    if rows.dtype == spec.tensor_meta.dtype:
        return cls(rows, spec, requires_grad=False)
    casts = vars(spec).setdefault("_shardq8_casts", {})  # making a spec is slow
    if rows.dtype not in casts:
        cast = new_dtensor(cls, rows, spec.tensor_meta.shape, spec.mesh, spec.placements)
        casts[rows.dtype] = cast._spec
    return cls(rows, casts[rows.dtype], requires_grad=False)


def dtensor_elsewhere(cls: Any, rows: Tensor, spec: Any, device: torch.device) -> Any:
    """Returns a DTensor that is on `device` for all that torch can tell, whatever its rows are."""
    outline = torch.empty(0, dtype=rows.dtype, device=device)
    dtensor = DTensor.__new__(cls, outline, spec, requires_grad=False)
    dtensor._local_tensor = rows
    return dtensor


def mesh_of_one(device_type: str, name: str) -> Any:
    """Returns a mesh of this process alone, which needs no process group."""
    return DeviceMesh(device_type, [0], mesh_dim_names=(name,), _init_backend=False, _rank=0)


def replace_rows(dtensor: Any, rows: Tensor, cls: Any = None) -> None:
    """Does for a DTensor what assigning to `data` does for a plain one. It may become a `cls`."""
    old, cls = dtensor._local_tensor, cls or type(dtensor)
    if (old.dtype, old.device, type(dtensor)) != (rows.dtype, rows.device, cls):
        other, dtensor.__class__ = dtensor_like(cls, rows, dtensor), cls
        with without_overrides():
            Tensor.data.__set__(dtensor, other)  # type: ignore[attr-defined]
        dtensor._spec = other._spec
    dtensor._local_tensor = rows


def widen_rows(grad: Any, wide: Tensor) -> None:
    """Gives a gradient its rows in a wider dtype. Its version rises, as after any other change."""
    torch.autograd.graph.increment_version([wide] * (rows_in(grad)._version + 1))
    replace_rows(grad, wide)


class Streams:
    """FSDP2's streams and buffers in flight, which all units of a model share."""

    @_needed
    def __init__(self, mesh: Any) -> None:
        self.mesh = mesh
        self._root: Any = fully_shard(nn.Identity(), mesh=mesh)
        self._state: Any = self._root._get_fsdp_state()
        self._state._lazy_init()
        self.context = self._state._comm_ctx
        self.reducing: list[Any] = []
        """FSDP2's groups that have started a reduction since the last `finish_reductions`."""

    @property
    def copy_in_stream(self) -> Any:
        return self.context.all_gather_copy_in_stream

    @property
    def reducing_streams(self) -> list[Any]:
        return [self.context.reduce_scatter_stream, self.context.all_reduce_stream]

    def _current(self) -> Any:
        return self.context.device_handle.current_stream()

    def gather_after_current_work(self) -> None:
        """Gathers run ahead of the computation, unless the rows may have been written."""
        current = self._current()
        self.context.all_gather_copy_in_stream.wait_stream(current)
        self.context.all_gather_stream.wait_stream(current)

    def free_last_gather(self) -> None:
        if last := self.context.all_gather_state:
            self.context.all_gather_copy_in_stream.wait_event(last.event)
            self.context.all_gather_stream.wait_event(last.event)
            self.context.all_gather_state = None

    def wait_for_reductions(self) -> None:
        """Makes the current stream wait, and not the host."""
        if self.reducing:
            current = self._current()
            current.wait_stream(self.context.reduce_scatter_stream)
            current.wait_stream(self.context.all_reduce_stream)

    @_needed
    def finish_reductions(self) -> None:
        self.wait_for_reductions()
        self._state._state_ctx.manual_backward_finalization_active = False  # new torch asks
        self._state._root_post_backward_final_callback()
        while self.reducing:
            self.reducing.pop().finalize_backward()


class NoStreams:
    """Stands in for `Streams` on a single rank, where FSDP2 has nothing to gather or reduce."""

    def _nothing(self) -> None:
        pass

    gather_after_current_work = free_last_gather = _nothing
    wait_for_reductions = finish_reductions = _nothing


class Carrier:
    """Gathers one unit's weights and reduces their gradients, through a group of FSDP2's."""

    @_needed
    def __init__(self, streams: Streams, params: Sequence[Any], has_rows: bool = True) -> None:
        """The rows of each DTensor must begin a storage that has room for FSDP2's padding.

        Without `has_rows` they are not read, and each gather is given its inputs.
        """
        self._streams, self._has_rows = streams, has_rows
        holder: Any = nn.Identity()
        names = [f"rows_{index}" for index in range(len(params))]
        for name, param in zip(names, params, strict=True):
            outline = torch.empty(shape_of(param), dtype=rows_in(param).dtype, device="meta")
            holder.register_parameter(name, nn.Parameter(outline, requires_grad=False))
        self._holder: Any = fully_shard(holder, mesh=streams.mesh, reshard_after_forward=True)
        self._group: Any = self._holder._get_fsdp_state()._fsdp_param_group
        self._group.comm_ctx = streams.context
        self._records = self._group.fsdp_params
        _torch.require(self._records[0], "_sharded_param_data", feature="stage 3")
        for index, (name, param) in enumerate(zip(names, params, strict=True)):
            rows, record = rows_in(param), self._records[index]
            record.sharded_param = nn.Parameter(dtensor_like(DTensor, rows, param), False)
            allow_any_gradient_dtype(record.sharded_param)
            holder.register_parameter(name, record.sharded_param)
            self.point_at(index, rows)
        self._group.lazy_init()
        ranks = streams.mesh.size(-1)
        self._shapes = [
            ((-(-shape[0] // ranks) * ranks, *shape[1:]), tuple(shape))
            for shape in map(shape_of, params)
        ]
        """Each whole weight's shape, with FSDP2's padding and without it."""
        # Nothing reads the holder, so FSDP2 need not swap its parameters back and forth.
        _torch.require(self._group, "_to_unsharded", feature="stage 3")
        self._group._to_unsharded = lambda: None
        for index, (record, param) in enumerate(zip(self._records, params, strict=True)):
            self.point_at(index, rows := rows_in(param))
            # Gradients then get the parameter's class, which is also quicker to construct.
            _torch.require(record, "to_sharded_dtensor", feature="stage 3")
            record.to_sharded_dtensor = functools.partial(dtensor_like, type(param), like=param)
            # FSDP2 looks here for the whole gradient. It needs no memory for that.
            record._unsharded_param = nn.Parameter(
                rows.new_empty(()).expand(shape_of(param)), False
            )

    def point_at(self, index: int, rows: Tensor) -> None:
        record = self._records[index]
        record.sharded_param._local_tensor = rows
        if not self._has_rows:
            record._sharded_param_data = rows.new_empty(0)
            return
        padded = record.padded_sharded_param_size.numel()
        record._sharded_param_data = rows.as_strided((padded,), (1,))
        if not (rows.is_cpu or rows.is_meta):  # a model may be dropped while a gather reads it
            rows.record_stream(self._streams.context.all_gather_copy_in_stream)

    def with_padding(self, rows: Sequence[Tensor]) -> list[Tensor]:
        """Returns flat views of each weight's rows, which are equally long on all ranks."""
        sizes = (record.padded_sharded_param_size.numel() for record in self._records)
        return [each.as_strided((size,), (1,)) for each, size in zip(rows, sizes, strict=True)]

    def start_gather(
        self, dtypes: Sequence[torch.dtype | None], in_backward: bool, inputs: Sequence[Tensor] = ()
    ) -> None:
        """A weight whose entry in `dtypes` is None travels as it is stored.

        `inputs` are the padded rows for this gather alone, if the parameters have no memory.
        """
        for record, padded in zip(self._records, inputs, strict=False):
            record._sharded_param_data = padded
        for record, dtype in zip(self._records, dtypes, strict=True):
            record.param_dtype = dtype
        phases = type(self._group._training_state)
        self._group._training_state = phases.PRE_BACKWARD if in_backward else phases.FORWARD
        self._group.unshard()
        for record, padded in zip(self._records, inputs, strict=False):
            record._sharded_param_data = padded.new_empty(0)

    @_needed
    def finish_gather(self) -> list[Tensor]:
        """Returns new tensors that FSDP2 forgets, so that no use of them can meet freed memory."""
        for record, (padded_shape, _) in zip(self._records, self._shapes, strict=True):
            whole = record._sharded_param_data.new_empty(padded_shape, dtype=record.param_dtype)
            record.all_gather_outputs = [whole]
        self._group.wait_for_unshard()
        wholes = []
        for record, (padded_shape, shape) in zip(self._records, self._shapes, strict=True):
            whole = record.all_gather_outputs.pop()
            wholes.append(
                whole if shape == padded_shape else whole.as_strided_(shape, whole.stride())
            )
        return wholes

    def reduce(
        self, wholes: dict[int, Tensor], earlier: Sequence[Any], widening: Collection[int] = ()
    ) -> list[Any]:
        """Empties `wholes`, which have one dtype. Returns DTensors with their means over ranks.

        Each mean is added to its entry in `earlier`, unless that is None. Those of the weights in
        `widening` become fp32 first.
        """
        group, records = self._group, [self._records[index] for index in wholes]
        if widening and group in self._streams.reducing:  # it was reduced earlier in this pass
            self._streams.wait_for_reductions()
        group._orig_dtype = records[0].orig_dtype
        for record, index, grad in zip(records, list(wholes), earlier, strict=True):
            record._unsharded_param.grad = wholes.pop(index)
            if index in widening:
                widen_rows(grad, rows_in(grad).float())
            if grad is not None:
                record.sharded_param.grad = grad
        self._streams.reducing.append(group)
        try:
            group.post_backward()
            return [record.sharded_param.grad for record in records]
        except BaseException:
            for record in records:
                record._unsharded_param.grad = None
            raise
        finally:
            for record in records:
                record.sharded_param.grad = None
