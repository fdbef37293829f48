"""Loads pretrained weights, under the names that `from_pretrained` would give them.

Unlike a checkpoint, they are read straight into the model. One on the meta device gets parameters
that stay in their files until it is sharded or used.
"""

import collections
import contextlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from shardq8 import _on_disk, _rowmajor
from shardq8._compat import hugging_face, module_private
from shardq8._on_disk import InFile, OnDisk
from shardq8._text import printable
from shardq8.checkpoint import restoring, tree
from shardq8.checkpoint.format import sealed
from shardq8.checkpoint.format.pretrained import Weights
from shardq8.checkpoint.weights import WeightsLoad, has_own_loading_code, own_elements
from shardq8.comm.group import Group
from shardq8.errors import CheckpointError
from shardq8.optim.state_dict import matching
from shardq8.parallel import meta_init
from shardq8.parallel.unread import Unread, UnreadParameter

_COMPARED_AT_ONCE = 1 << 20
_UNQUANTIZED = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def restore(
    origin: object, group: Group, model: nn.Module, weights: Weights, strict: bool
) -> list[str]:
    """Loads the weights, and returns warnings. Call it on every rank of `group`."""
    with contextlib.ExitStack() as undos:
        with group.together(), sealed.blaming(origin):
            module = _addressee(model, weights.tensors)
            generation_config = hugging_face.generation_config(module, weights.generation_config)
            load = _PretrainedLoad(module, weights.tensors, strict, undos)
            load.read()
            if not load.can_be_tried:
                undos.callback(restoring.Undo(load.module).apply)
                load.commit()
        with group.together():
            # What no file holds, such as a model's rotary frequencies or a new head.
            meta_init.FirstValues(load.module).fill_all(torch.device("cpu"))
        with group.together():
            if load.can_be_tried:
                load.commit()
        undos.pop_all()
    if generation_config:
        module.generation_config = generation_config
    return [printable(f"shardq8 loaded {origin}. {each}") for each in load.warnings]


def _addressee(model: nn.Module, weights: Mapping[str, Any]) -> nn.Module:
    """Returns the model, or the one that it wholly wraps, if the names are those of that one."""
    names = set(map(matching.without_wrappers, weights))
    module, best, most = model, model, 0
    while not hugging_face.is_model(module):
        live = module.state_dict(keep_vars=True)
        if (
            count := len(names.intersection(map(matching.without_wrappers, live)))
        ) and count >= most:
            best, most = module, count
        inner = [child for child in module.children() if child.state_dict(keep_vars=True)]
        if len(inner) != 1 or module_private.saved_tensors(module) or has_own_loading_code(module):
            return best
        module = inner[0]
    live = module.state_dict(keep_vars=True)
    return module if len(names.intersection(map(matching.without_wrappers, live))) >= most else best


class _PretrainedLoad(WeightsLoad):
    def __init__(
        self, module: nn.Module, weights: object, strict: bool, undos: contextlib.ExitStack
    ) -> None:
        self._undos, self._filled = undos, set[int]()
        self.warnings: list[str] = []
        super().__init__(module, weights, strict)

    def _live_weights(self) -> Mapping[str, Any]:
        return self.module.state_dict(keep_vars=True)  # detaching would read an unread weight

    def _renamed(self, weights: Mapping[Any, Any]) -> Mapping[Any, Any]:
        is_diffusers = hugging_face.is_diffusers_model(self.module)
        if not (is_diffusers or hugging_face.is_model(self.module)):
            return super()._renamed(weights)
        aliases = collections.defaultdict(list)
        for name in self._live:
            aliases[hugging_face.PEFT_WRAPPERS.sub("", matching.without_wrappers(name))].append(
                name
            )
        live = {plain: self._live[names[0]] for plain, names in aliases.items()}
        weights = matching.renamed_weights(weights, live)
        if is_diffusers:
            found = hugging_face.renamed_by_diffusers(self.module, weights)
        else:
            found = self._renamed_by_transformers(weights, live, aliases)
        return {name: each for plain, each in found.items() for name in aliases.get(plain, [plain])}

    def _renamed_by_transformers(
        self, weights: Mapping[Any, Any], live: Mapping[str, Any], aliases: Mapping[str, list[str]]
    ) -> dict[str, Any]:
        """The names in `live` lack PEFT's parts. `aliases` lists the real names for each."""
        renamed, conversions = hugging_face.map_names(self.module, weights, live)
        found = {new: weights[old] for old, new in renamed.items()}
        for conversion in conversions:
            found |= _converted(conversion, weights)
        for target, origin in list(self.module.all_tied_weights_keys.items()):  # type: ignore[union-attr, operator]
            if target in found and origin in found:
                is_tied = target in live and live[target] is live.get(origin)
                if is_tied and _differ(found[target], found[origin], live[target]):
                    self._untie(target, aliases[target][0], origin)
            elif target in found or origin in found:
                found[target] = found[origin] = found.get(origin, found.get(target))
                if target in live and origin in live and live[target].is_meta:
                    self._tie(aliases[target][0], live[origin])
        return found

    def _tie(self, name: str, origin: Tensor) -> None:
        """Restores a tie that was lost, as under accelerate's `init_empty_weights`."""
        path, _, attribute = name.rpartition(".")
        holder = self.module.get_submodule(path)
        self._undos.callback(setattr, holder, attribute, self._live[name])
        setattr(holder, attribute, origin)

    def _untie(self, target: str, name: str, origin: str) -> None:
        """Follows `from_pretrained`, on which the weights of T5 v1.1 and Flan-T5 rely."""
        tied = self._live[name]
        if not (tied.is_meta or isinstance(tied, Unread)):  # an optimizer or DDP may hold it
            raise CheckpointError(
                f"its {target!r} and {origin!r} differ, and the model ties them. Build the model "
                "on the meta device and load before sharding, or first untie the two"
            )
        path, _, attribute = name.rpartition(".")
        holder, ties = self.module.get_submodule(path), vars(self.module)["all_tied_weights_keys"]
        self._undos.callback(setattr, holder, attribute, tied)
        self._undos.callback(ties.update, {target: ties.pop(target)})
        blank = torch.empty(tied.shape, dtype=tied.dtype, device="meta")
        setattr(holder, attribute, nn.Parameter(blank, tied.requires_grad))
        self.warnings.append(
            f"Its {target!r} and {origin!r} differ, so they are no longer tied, as in "
            "from_pretrained. Make the optimizer after this."
        )

    def _as_tensor(self, path: tree.Path, saved: OnDisk) -> Tensor:
        return Unread.of(saved, saved.dtype)

    def _take(self, module: nn.Module, name: str, live: Tensor, saved: Tensor | OnDisk) -> None:
        if (
            live.dtype in _UNQUANTIZED
            and saved.dtype.itemsize == 1
            and isinstance(live, nn.Parameter)
        ):
            raise CheckpointError(
                f"its {name!r} is quantized to {saved.dtype}, and a cast would lose the scales. "
                "Load the model's unquantized weights"
            )
        self._filled.add(id(live))
        if live.is_meta or isinstance(live, Unread):
            if isinstance(live, nn.Parameter) and isinstance(saved, OnDisk) and live.dim():
                self._give(module, live, UnreadParameter.of(saved, live.dtype))
                return
            with torch.inference_mode(False):
                self._give(module, live, torch.empty(live.shape, dtype=live.dtype, device="cpu"))
        super()._take(module, name, live, saved)

    def _give(self, module: nn.Module, live: Tensor, values: Tensor) -> None:
        self._undos.callback(
            module_private.swap, module, live, meta_init.give(module, live, values)
        )

    def _route(self) -> None:
        try:
            missing, unexpected = self._load_state_dict(strict=False) or ([], [])
        except CheckpointError as error:
            if not self._has_other_shapes:
                raise
            raise CheckpointError(
                f"{error} Shapes must match, also with strict=False. Build the model with the "
                "saved shapes, load it, and then replace or resize the layers that are to differ"
            ) from None
        excused = set(self._filled)  # so one name is enough for tied weights
        for layer in self.module.modules():
            for adapter in hugging_face.adapter_modules(layer):
                excused.update(map(id, adapter.parameters()))
        params = dict(self.module.named_parameters(remove_duplicate=False))
        missing = [name for name in missing if id(params.get(name)) not in excused]
        is_lenient = hugging_face.is_model(self.module)  # a file often has another task's head
        if is_lenient:
            missing, unexpected = hugging_face.without_harmless(self.module, missing, unexpected)
        lacks = f"It has nothing for {_listed(missing)}. " if missing else ""
        spares = f"The model has no place for its {_listed(unexpected)}. " if unexpected else ""
        is_partial = missing or (unexpected and not is_lenient)
        if (none_fits := len(unexpected) == len(self._weights)) or (is_partial and self._strict):
            or_some = "" if none_fits else ", or strict=False to load those that do fit"
            raise CheckpointError(
                f"its weights do not fit this {type(self.module).__name__}. {lacks}{spares}Pass "
                f"the module that they belong to{or_some}"
            )
        if missing or unexpected:
            self.warnings.append(f"{lacks}{spares}".strip())


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - 4} more" if len(names) > 4 else ""
    return ", ".join(map(repr, names[:4])) + more


def _differ(first: Tensor | OnDisk, second: Tensor | OnDisk, live: Tensor) -> bool:
    """Compares two saved weights, as far as this rank holds the live one."""
    if (
        first.shape != second.shape
        or first is second
        or (isinstance(first, InFile) and first == second)
    ):
        return first.shape != second.shape
    own = own_elements(live, first)
    return not all(
        torch.equal(*(_on_disk.read(each, *span).to("cpu", live.dtype) for each in (first, second)))
        for span in _rowmajor.spans(own.start, own.stop, _COMPARED_AT_ONCE)
    )


def _converted(conversion: hugging_face.Conversion, weights: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the weights that a conversion makes. It runs on the meta device, for their shapes."""
    saved = {
        key: [weights[name] for name in names] for key, names in conversion.saved_names.items()
    }
    blanks = {
        key: [torch.empty(each.shape, dtype=each.dtype, device="meta") for each in listed]
        for key, listed in saved.items()
    }
    inputs = [each for listed in saved.values() for each in listed]
    first_blank = next(iter(blanks.values()))[0]
    try:
        made = conversion.apply(blanks)
    except (RuntimeError, ValueError) as error:
        raise CheckpointError(
            f"transformers cannot make {conversion.first_target!r} from its weights ({error})"
        ) from error
    result: dict[str, Any] = {}
    for name, blank in made.items():
        is_range = (
            blank.untyped_storage() is first_blank.untyped_storage() and blank.is_contiguous()
        )
        if is_range and isinstance(only := inputs[0], InFile) and blank.dtype == only.dtype:
            offset = only.offset + int(blank.storage_offset()) * blank.itemsize
            result[name] = InFile(only.file, offset, only.dtype, blank.shape)  # as of a split
        else:
            result[name] = _Converted(conversion, name, saved, blank.dtype, blank.shape)
    return result


@dataclass(frozen=True, eq=False)
class _Converted(OnDisk):
    """Stands for a weight that transformers makes from saved ones, such as a layer's experts."""

    conversion: hugging_face.Conversion = field(repr=False)
    name: str
    saved: Mapping[str, Sequence[Tensor | OnDisk]]
    dtype: torch.dtype
    shape: torch.Size

    def read(self, start: int, stop: int) -> Tensor:
        wanted, skipped = slice(None), 0
        if self.conversion.is_row_by_row:
            row = math.prod(self.shape[1:])
            wanted, skipped = slice(start // row, -(-stop // row)), start // row * row
        tensors = {
            key: [each.whole() if isinstance(each, OnDisk) else each for each in listed[wanted]]
            for key, listed in self.saved.items()
        }
        values = self.conversion.apply(tensors)[self.name]
        return _rowmajor.read(values, start - skipped, stop - skipped)
