"""What `optimizer.state[p]` is. `stored_in` gives its tensors as they are stored."""

from collections.abc import ItemsView, Iterator, KeysView, Mapping, MutableMapping, ValuesView
from typing import Any

import torch
from torch import Tensor

from shardq8.codecs import CORRECTION, FP32, Codec, codecs_for, lattice4
from shardq8.optim import background, noise, pinned
from shardq8.optim.shard import Shard
from shardq8.optim.state import guards
from shardq8.rules import Rule

# Turning off momentum or amsgrad keeps their state, as in torch.
_MAY_REST = ("momentum_buffer", "max_exp_avg_sq")
_SUFFIXES = ("", "_codes", "_scales")


class ParamState(dict[str, Any]):
    """A parameter's flat tensors, and which codec they are in.

    To other code, each of torch's names for the state either works as in torch or raises.
    """

    def __init__(
        self,
        stored: Mapping[str, Any],
        rule: Rule,
        codec: Codec,
        shape: torch.Size,
        is_whole: bool,
        shard: Shard | None = None,
    ) -> None:
        """`shape` is the parameter's, and `is_whole` says whether all of its state is here."""
        self.rule, self.codec, self._shape = rule, codec, shape if is_whole else None
        # A whole vector's codes have its shape. DeepSpeed looks for them so in its flat partitions.
        self._rows = shape[0] if len(shape) > int(is_whole) else None
        self._slabs = shard.slabs if shard else None
        self.offloaded_from = shard.offloaded_from if shard else None
        self._steps_on_the_host = shard is not None and shard.device != shard.param.device
        super().__init__(
            {key: self._placed(key, value) for key, value in stored_in(stored).items()}
        )

    def become(self, other: "ParamState") -> None:
        """Takes another state's content in place, since a user may hold this dict."""
        self.clear()
        super().update(stored_in(other))
        vars(self).update(vars(other))

    def __contains__(self, key: object) -> bool:
        return super().__contains__(key) or self._is_encoded(key)

    def __getitem__(self, key: str) -> Any:
        in_loop = isinstance(key, guards.Key)
        self._require_stored(key := guards.unguarded(key))
        shown = self._shown(key, super().__getitem__(key))
        if in_loop and self._is_field(key) and isinstance(shown, Tensor) and self.codec != FP32:
            shown = shown.as_subclass(guards.Encoded) if type(shown) is Tensor else shown
        if isinstance(shown, guards.OwnPart) or (in_loop and isinstance(shown, guards.Guarded)):
            shown.in_loop, shown.rows = in_loop, self._rows
        return shown

    def __setitem__(self, key: str, value: Any) -> None:
        """Stores a value. A moment in torch's form is encoded before the next step or save."""
        key, value = guards.unguarded(key), guards.unguarded(value)
        if self._is_fp32_moment(key, value) and value.shape == self._shape:
            value = value.view(-1) if value.is_contiguous() else value
        value = self._placed(key, value)
        if self._is_stepped_on_the_host(key, value):
            held: Any = super().get(key)
            is_held = type(held) is Tensor and held.dtype == value.dtype and held.is_set_to(value)
            value = held if is_held else value.detach()  # as `_shown` does, and for its reason
        super().__setitem__(key, value)

    def __delitem__(self, key: str) -> None:
        self._require_stored(key)
        super().__delitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def setdefault(self, key: str, default: Any = None) -> Any:
        if key not in self:
            self[key] = default
        return self[key]

    def pop(self, key: str, *default: Any) -> Any:
        self._require_stored(key := guards.unguarded(key))
        return self._shown(key, super().pop(key, *default))

    def update(self, *args: Any, **kwargs: Any) -> None:
        for key, value in dict(*args, **kwargs).items():
            self[key] = value

    def __iter__(self) -> Iterator[str]:
        hidden = list(filter(self._is_encoded, self.rule.torch_names))
        keys = super().__iter__()
        return (guards.Key(key, hidden) if hidden and type(key) is str else key for key in keys)

    # Unlike a dict's own, these views go through the methods above.
    def keys(self) -> Any:
        return KeysView(self)

    def items(self) -> Any:
        return ItemsView(self)

    def values(self) -> Any:
        return ValuesView(self)

    def __reduce__(self) -> Any:
        return dict, (stored_in(self),)

    def _placed(self, key: str, value: Any) -> Any:
        """Keeps offloaded state on the host, although Lightning moves each tensor to the GPU."""
        if key == noise.KEY and isinstance(value, Tensor):
            return value.cpu()  # the host reads it
        if not (self._slabs or self._steps_on_the_host) or type(value) is not Tensor:
            return value
        if not self._is_for_kernels(key):
            return value
        if self._slabs is None:
            return value.cpu()
        # The scales are few bytes, but would be a third of the requests over the bus.
        stays = key == "step" or key.endswith("_scales")
        return value.to(self._slabs.gpu) if stays else self._slabs.holding(value)

    def _is_for_kernels(self, key: str) -> bool:
        return key in ("step", CORRECTION.name) or self._is_field(key)

    def _is_stepped_on_the_host(self, key: str, value: object) -> bool:
        return self._steps_on_the_host and type(value) is Tensor and self._is_for_kernels(key)

    def wait_for_kernels(self) -> None:
        """Waits for any kernel that writes host memory of this state while the program goes on."""
        pinned.wait_for(self.offloaded_from)
        if self._steps_on_the_host:
            background.wait()

    def _is_field(self, key: str) -> bool:
        return any(key == field.name for field in self.codec.fields(self.rule))

    def _is_encoded(self, key: object) -> bool:
        """Says whether this is torch's name for state that is here under other names."""
        if guards.unguarded(key) not in self.rule.torch_names or super().__contains__(key):
            return False
        slot = self.rule.slots[self.rule.torch_names.index(str(key))]
        return super().__contains__(self.codec.slot_fields(slot)[0].name)

    def _require_stored(self, key: str) -> None:
        if self._is_encoded(key):
            raise guards.encoded_error(key)

    def _is_fp32_moment(self, key: str, value: object) -> bool:
        return self.codec == FP32 and key in self.rule.torch_names and type(value) is Tensor

    def _shown(self, key: str, value: Any) -> Any:
        if isinstance(value, Tensor) and value.is_cpu:
            self.wait_for_kernels()
        if self._is_stepped_on_the_host(key, value):
            value = value.detach()  # a step sees that an alias is kept, and does not overlap
        if self._is_fp32_moment(key, value) and value.dim() == 1:
            if self._shape is None:
                return value.as_subclass(guards.OwnPart)
            if value.shape != self._shape and len(value) == self._shape.numel():
                return value.view(self._shape)
        signed_codes = (f"{slot.name}_codes" for slot in self.rule.slots if slot.signed)
        if self.codec.name == "dynamic" and key in signed_codes and type(value) is Tensor:
            return value.as_subclass(guards.OffsetCodes)
        return value


def stored_in(state: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the stored tensors in a plain dict, without guards and safe to read on the host."""
    if isinstance(state, ParamState):
        state.wait_for_kernels()
    return for_kernels(state)


def for_kernels(state: Mapping[str, Any]) -> dict[str, Any]:
    """Does as `stored_in`, but does not wait for kernels that are writing offloaded state."""
    items = dict.items(state) if isinstance(state, ParamState) else state.items()
    return {guards.unguarded(key): guards.unguarded(value) for key, value in items}


def codec_of(rule: Rule, state: Mapping[str, Any]) -> Codec | None:
    """Returns the state's codec, or any that fits its tensors if other code has rewritten it."""
    recorded, stored = [state.codec] if isinstance(state, ParamState) else [], stored_in(state)
    for codec in (*recorded, *codecs_for(rule)) if rule.slots else [FP32]:
        if all(getattr(stored.get(f.name), "dtype", None) == f.dtype for f in codec.fields(rule)):
            return codec
    return None


def others_in(rule: Rule, state: Mapping[str, Any]) -> dict[str, Any]:
    """Returns what other code keeps in the state, as Lookahead keeps its slow weights."""
    moments = [*_MAY_REST, *rule.torch_names, *(slot.name for slot in rule.slots)]
    ours = {"step", CORRECTION.name, lattice4.CODES}
    ours |= {name + end for name in moments for end in _SUFFIXES}
    return {key: value for key, value in stored_in(state).items() if key not in ours}


def is_unstarted(rule: Rule, state: Mapping[str, object]) -> bool:
    """Says whether it has no moments yet, as also when SGD's momentum has just risen from 0."""
    ours = stored_in(state).keys() - others_in(rule, state).keys()
    return not ours or (bool(rule.slots) and ours <= {"step", CORRECTION.name})


def keep(states: MutableMapping[Tensor, Any], param: Tensor, state: ParamState) -> None:
    if isinstance(held := states.get(param), ParamState):
        held.become(state)
    else:
        states[param] = state
