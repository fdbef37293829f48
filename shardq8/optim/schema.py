"""Our state dict, which docs/format.md specifies. It mentions no rank."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from torch import Tensor

from shardq8.codecs import CODECS
from shardq8.optim import casts, mesh, shards
from shardq8.optim.saved import CheckpointError, Deferred, Saved, codec_of, fields_in, is_unstarted
from shardq8.rules import Rule

if TYPE_CHECKING:
    from shardq8.optim.base import Optimizer8bit

FORMAT_VERSION = 1
HEADER = "shardq8"
# torch.distributed.checkpoint fills in a state dict of ours, and may leave what it does not find.
# This prefix of `codec` shows that it did, in the same way on every rank.
_BLANK = "blank "
BLANK_ADVICE = (
    "torch.distributed.checkpoint leaves them so when it loads another optimizer's state. Load "
    "that state into the optimizer that saved it, and then call shardq8.convert"
)


@dataclass(frozen=True)
class Share:
    """Stands in for a flat tensor of which this process holds `values`, from `start` on."""

    values: Tensor
    start: int
    total: int


def write(optimizer: "Optimizer8bit", as_shares: bool) -> dict[str, Any]:
    state, groups = {}, []
    indices: dict[Tensor, int] = {}
    names = optimizer._names()
    position = 0
    for group in optimizer.param_groups:
        rule = optimizer._rule(optimizer.defaults | group)
        for param in group["params"]:
            index = indices.setdefault(param, position)
            position += 1
            if not is_unstarted(rule, optimizer.state.get(param, {})):
                entry = _entry(optimizer, param, rule, as_shares)
                entry["codec"] = _BLANK * optimizer._stepper.made_blank_state + entry["codec"]
                state[index] = {"name": names.get(param), "shape": list(param.shape), **entry}
        groups.append({**group, "params": [indices[param] for param in group["params"]]})
    header = {"format": FORMAT_VERSION, "rule": optimizer._rule_name}
    if skipped := optimizer.skipped_steps:
        header["skipped_steps"] = skipped
    return {"state": state, "param_groups": groups, HEADER: header}


def _entry(
    optimizer: "Optimizer8bit", param: Tensor, rule: Rule, as_shares: bool
) -> dict[str, Any]:
    state = optimizer.state[param]
    codec = codec_of(rule, state)
    if codec is None:
        raise RuntimeError(f"The state of {optimizer._label(param)} does not fit its param group.")
    fields = fields_in(state, codec, rule)
    if mesh.is_dtensor(param):
        return shards.write(param, state, codec, fields)
    entry = {"codec": codec.name, "step": state["step"], **{f.name: state[f.name] for f in fields}}
    if as_shares:
        start, _ = optimizer._sharing.run(param)
        for field in fields:
            share = Share(state[field.name], field.length(start), field.length(param.numel()))
            entry[field.name] = share
    return entry


def check_version(version: object) -> None:
    if type(version) is not int or version < 1:
        raise CheckpointError(f"the format version {version!r} is not valid")
    if version > FORMAT_VERSION:
        raise CheckpointError(
            f"it has format version {version}, and this release reads up to {FORMAT_VERSION}: "
            "upgrade shardq8"
        )


def is_ours(entry: Mapping[str, Any]) -> bool:
    return "codec" in entry


def is_blank(entry: Mapping[str, Any]) -> bool:
    return str(entry.get("codec")).startswith(_BLANK)


def read_entry(
    entry: Mapping[str, Any],
    rule: Rule,
    shape: tuple[int, ...],
    count: int,
    dtensor: Tensor | None = None,
) -> Saved:
    """The whole parameter's state, or that of `dtensor`'s local shard."""
    name, _, layout = str(entry["codec"]).removeprefix(_BLANK).partition(" ")
    codec = CODECS.get(name)
    if codec is None:
        raise CheckpointError(f"the codec {entry['codec']!r} is unknown")
    check_shape(entry.get("shape"), shape)
    tensors, rounded = dict(entry), False
    for field in fields_in(entry, codec, rule):
        values = entry.get(field.name)
        if not isinstance(values, Tensor | Deferred):
            raise CheckpointError(f"{field.name} is missing")
        if values.numel() != field.length(count):
            raise CheckpointError(
                f"{field.name} should hold {field.length(count)} values, but holds {values.numel()}"
            )
        if values.dtype != (carrier := shards.carrier(field) if layout else field.dtype):
            if carrier != field.dtype:  # a cast of bits that only look like floats
                raise CheckpointError(f"{field.name} was cast to {values.dtype}, which ruins it")
            tensors[field.name] = casts.cast_back(values, field)
            rounded |= not casts.holds(values.dtype, field.dtype)
    saved = Saved(rule, codec, tensors, read_step(entry.get("step")))
    filled_by_torch = [field.name for field in codec.fields(rule)] == rule.torch_names
    if saved.step and is_blank(entry) and not filled_by_torch:
        raise CheckpointError(
            f"it has taken {saved.step} steps, yet its moments are blank. {BLANK_ADVICE}"
        )
    if layout or dtensor is not None:
        saved = shards.narrow(saved, layout, shape, dtensor)
    return replace(saved, rounded=rounded)


def check_shape(saved: object, live: tuple[int, ...]) -> None:
    if not isinstance(saved, list | tuple) or tuple(saved) != live:
        shown = list(saved) if isinstance(saved, list | tuple) else saved
        raise CheckpointError(f"it was saved with shape {shown}, and now has shape {list(live)}")


def read_step(step: object) -> int:
    if isinstance(step, Tensor) and step.numel() == 1:
        step = step.item()
    if not isinstance(step, int | float) or not 0 <= step < 2**62 or step != int(step):
        raise CheckpointError(f"the step count {step!r} is not valid")
    return int(step)
