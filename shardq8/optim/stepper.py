"""Turns an optimizer's parameters into calls to kernels."""

from collections import defaultdict
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from shardq8 import _interrupts, _torch_private, backends
from shardq8.backends.cuda import runtime
from shardq8.backends.work import Hyper, Segment, Work, is_plain
from shardq8.codecs import CORRECTION, Codec
from shardq8.nn import stable_parameters
from shardq8.optim import checks, controls, mesh
from shardq8.optim.controls import Call
from shardq8.optim.saved import Saved, codec_of, fields_in, is_unstarted
from shardq8.optim.sharing import Sharing
from shardq8.rules import Rule

if TYPE_CHECKING:
    from shardq8.optim.base import Optimizer8bit

_address, _is_unwritten_zero = Tensor.data_ptr, _torch_private.is_unwritten_zero
# Turning off momentum or amsgrad keeps their state, as in torch.
_MAY_REST = ("momentum_buffer", "max_exp_avg_sq")


class _Binding(NamedTuple):
    """A checked parameter. It holds while `signature` does, which is cheap to take each step."""

    signature: tuple[Any, ...]
    settings: tuple[Any, ...]
    segment: Segment
    call: Call


def _signature(param: Tensor, grad: Tensor, state: Mapping[str, Tensor]) -> tuple[Any, ...]:
    try:
        return (
            _address(param),
            param.shape,
            param.dtype,
            grad.dtype,
            *map(_address, state.values()),
        )
    except TypeError:  # not every value is a tensor, which binding anew will put right or refuse
        return ()


class Stepper:
    def __init__(self) -> None:
        self._bindings: dict[int, _Binding] = {}
        self._calls: dict[Call, Call] = {}  # equal calls are one object, which is faster to compare
        self.has_shards = self.is_torn = False
        self.made_blank_state = False
        """Whether the state exists only because torch's `get_state_dict` asked for some."""

    def forget(self) -> None:
        self._bindings.clear()
        self.made_blank_state = self.is_torn = False

    def step(self, optimizer: "Optimizer8bit") -> None:
        """Whatever can be refused is refused before the first weight changes."""
        optimizer._sharing.admit(optimizer)
        is_first = not optimizer.state
        if is_first:  # Accelerate swaps the parameters for DTensors after they were given
            optimizer._fp32_params |= stable_parameters().intersection(optimizer._params())
        calls, stepped = self._collect(optimizer)
        self.made_blank_state = is_first and _torch_private.steps_only_to_make_state()
        if self.made_blank_state:
            return
        by_device = controls.gather(optimizer, calls)
        phases = defaultdict(list)
        for call, work in calls.items():
            phases[call.phase].append((call, work))

        begun = False

        def update(phase: int) -> None:
            nonlocal begun
            begun = True
            for call, work in phases[phase]:
                call.kernel(work, by_device[call.device])

        with _interrupts.deferred():
            try:
                optimizer._sharing.step(optimizer, update)
            except BaseException:
                self.is_torn |= begun
                raise
            self.is_torn = False
            # Autograd cannot see a write through a pointer.
            torch.autograd.graph.increment_version(stepped)

    def _collect(self, optimizer: "Optimizer8bit") -> tuple[dict[Call, Work], list[Tensor]]:
        """This loop runs once per tensor and step, so it is written for speed."""
        calls: dict[Call, Any] = {}
        stepped: dict[int, Tensor] = {}
        new_states: dict[Tensor, dict[str, Tensor]] = {}
        new_bindings: dict[int, _Binding] = {}
        sharing, states, bindings = optimizer._sharing, optimizer.state, self._bindings
        shards_gradients = sharing.shards_gradients
        capturing = runtime.is_capturing()
        index = -1
        call: Call | None = None
        work: list[tuple[Segment, Tensor, Hyper]] = []
        for group in optimizer.param_groups:
            group = optimizer.defaults | group
            rule = optimizer._rule(group)
            if capturing:
                checks.check_capture(group)
            hyper = Hyper(_lr(group["lr"]), rule.hyperparameters(group), bool(group["maximize"]))
            settings = (rule.native, *(group[name] for name in optimizer._option_names))
            for param in group["params"]:
                index += 1
                grad, key = param.grad, id(param)
                if grad is None or key in stepped:
                    continue
                stepped[key] = weight = param
                if shards_gradients:
                    grad = sharing.local_grad(param, grad)
                elif (
                    type(grad) is not Tensor
                    or grad.is_sparse
                    or grad.shape != param.shape
                    or _is_unwritten_zero(grad)
                    or grad.is_neg()
                ):
                    weight, grad = self._unwrap(optimizer, param, grad)
                binding, state = bindings.get(key), states.get(param)
                if (
                    binding is None
                    or binding.segment.state is not state
                    or binding.settings != settings
                    or binding.segment.seed != index
                    or binding.signature != _signature(weight, grad, state)
                ):
                    if capturing:  # every replay would make the state afresh
                        raise RuntimeError(
                            f"Take one step of {optimizer._label(param)} before capturing it."
                        )
                    checks.check_weight(param, optimizer._label, weight)
                    state = new_states[param] = _usable_state(optimizer, param, group, rule)
                    segment, new_call = _bind(optimizer, param, grad, group, state, index)
                    new_call = self._calls.setdefault(new_call, new_call)
                    signature = _signature(weight, grad, state)
                    binding = new_bindings[key] = _Binding(signature, settings, segment, new_call)
                if binding.call is not call:
                    call, work = binding.call, calls.setdefault(binding.call, [])
                work.append((binding.segment, grad, hyper))

        if new_bindings:
            optimizer._partitions.check_step(optimizer)
            checks.check_disjoint(list(stepped.values()), optimizer._label)
            states.update(new_states)
            bindings.update(new_bindings)
        return calls, list(stepped.values())

    def _unwrap(
        self, optimizer: "Optimizer8bit", param: Tensor, grad: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The weight and gradient that a kernel can reach, where the gradient is unusual."""
        if not mesh.is_dtensor(param):
            grad = _torch_private.with_memory(grad) if is_plain(grad) else grad
            _check_whole_grad(optimizer, param, grad)
            return param, grad
        if type(optimizer._sharing) is not Sharing:
            raise TypeError(
                f"{optimizer._label(param)} is a DTensor, which is sharded already. Use the "
                "optimizer without shardq8.shard or ShardQ8Strategy."
            )
        self.has_shards = True
        weight, grad = mesh.local(param), mesh.local_grad(param).contiguous()
        if not weight.is_contiguous() or grad.shape != weight.shape:
            raise ValueError(
                f"The local shard of {optimizer._label(param)} must be contiguous, and have the "
                "shape of its gradient's."
            )
        return weight, grad


def _lr(lr: Tensor | float) -> Tensor | float:
    """The kernel reads an fp32 tensor on its own device, so that the host need not."""
    if not isinstance(lr, Tensor):
        return float(lr)
    return lr.view(()) if lr.is_cpu else lr.view(()).float()


def _check_whole_grad(optimizer: "Optimizer8bit", param: Tensor, grad: Tensor) -> None:
    checks.check_weight(param, optimizer._label)
    checks.check_grad(param, grad, optimizer._label)
    if grad.shape != param.shape:
        raise RuntimeError(
            f"{optimizer._label(param)} has shape {list(param.shape)}, "
            f"but its gradient has shape {list(grad.shape)}."
        )


def _usable_state(
    optimizer: "Optimizer8bit", param: Tensor, group: dict[str, Any], rule: Rule
) -> dict[str, Tensor]:
    """The parameter's state: created, moved to its device or re-encoded, as need be."""
    checks.check_options(group)
    codec, (start, stop) = optimizer._codec(param, group), optimizer._sharing.run(param)
    count = mesh.local(param).numel()
    if start < stop and any(edge % codec.block and edge < count for edge in (start, stop)):
        raise RuntimeError(f"{optimizer._label(param)} was not sharded for the {codec.name} codec.")
    held = optimizer.state.get(param, {})
    state = _moments(optimizer, param, held, codec, rule)
    if optimizer._is_corrected(param, group):
        kept = held.get(CORRECTION.name)
        if kept is None or (kept.dtype, kept.shape) != (CORRECTION.dtype, (stop - start,)):
            kept = CORRECTION.zeros(stop - start, param.device)
        state[CORRECTION.name] = kept.to(param.device).contiguous()
    return state


def _moments(
    optimizer: "Optimizer8bit", param: Tensor, state: dict[str, Any], codec: Codec, rule: Rule
) -> dict[str, Tensor]:
    start, stop = optimizer._sharing.run(param)
    if is_unstarted(rule, state):
        step = torch.zeros((), dtype=torch.int64, device=param.device)
        return {"step": step, **codec.zeros(rule, stop - start, param.device)}

    count = state.get("step")
    if isinstance(count, int | float) or (isinstance(count, Tensor) and count.is_floating_point()):
        # torch.optim's form. DeepSpeed's universal loader writes all of it over what was here.
        plain = {name: state[name] for name in rule.torch_names if name in state}
        state = (plain or state) | {"step": torch.tensor(int(count))}
    held = codec_of(rule, state)
    if held is None or not _is_sound(state, held, rule, stop - start):
        raise RuntimeError(
            f"The state of {optimizer._label(param)}, which holds {list(state)}, does not fit its "
            "shape or its param group. Undo the change, or delete the state to start it afresh."
        )
    own = {"step", CORRECTION.name, *(field.name for field in held.fields(rule))}
    resting = {name: values for name, values in state.items() if name not in own}
    if foreign := [name for name in resting if not str(name).startswith(_MAY_REST)]:
        raise RuntimeError(
            f"optimizer.state holds {foreign[0]!r} for {optimizer._label(param)}, which shardq8 "
            "could neither shard nor save. Keep it outside the optimizer."
        )
    if held != codec:
        saved = Saved(rule, held, state, int(state["step"]), first=start)
        return saved.restore(codec, start, stop, param.device)
    names = "step", *(field.name for field in codec.fields(rule))
    return {name: state[name].to(param.device).contiguous() for name in names} | resting


def _is_sound(state: dict[str, Any], codec: Codec, rule: Rule, count: int) -> bool:
    return (
        all(isinstance(values, Tensor) for values in state.values())
        and all(
            (state[f.name].dtype, state[f.name].shape) == (f.dtype, (f.length(count),))
            for f in fields_in(state, codec, rule)
        )
        and "step" in state
        and (state["step"].dtype, state["step"].shape) == (torch.int64, ())
    )


def _bind(
    optimizer: "Optimizer8bit",
    param: Tensor,
    grad: Tensor,
    group: dict[str, Any],
    state: dict[str, Tensor],
    index: int,
) -> tuple[Segment, Call]:
    checks.check_grad(param, grad, optimizer._label)
    checks.check_dtype(param, grad.dtype, lambda p: f"the gradient of {optimizer._label(p)}")
    if grad.device != param.device:
        raise RuntimeError(f"{optimizer._label(param)} and its gradient are on different devices.")
    variant = optimizer._variant(param, group, grad.dtype)
    kernel = backends.kernel_for(group["backend"], variant, param.device)
    start, stop = optimizer._sharing.run(param)
    offset = mesh.box(param).origin(param.shape)
    segment = Segment(mesh.local(param), state, variant, start, stop, index, index, offset)
    return segment, Call(optimizer._sharing.phase(param), kernel, param.device)
