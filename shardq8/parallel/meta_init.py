"""Gives a model that was built on the meta device its memory and values, a block at a time.

A tensor on the meta device has no values, so they must come from the model's own initialisers.
torch does count the writes to such a tensor. If there were more than those initialisers make, some
other code meant it to have values that are now lost. If there was none, it is a copy.
"""

import contextlib
import functools
import inspect
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from shardq8._compat import hugging_face, module_private
from shardq8.parallel.blocks import inner_first

NEEDS_STAGE_3 = (
    "This model is on the meta device. Build it on the CPU, fill it with shardq8.load, or use "
    "stage=3."
)

_Initialiser = Callable[[], object]
_Slot = tuple[nn.Module, str]


def has_parameters(model: nn.Module) -> bool:
    return any(param.is_meta for param in model.parameters())


def _own_tensors(module: nn.Module) -> dict[str, Tensor]:
    tables = module_private.tensor_tables(module)
    return {name: each for table in tables for name, each in table.items() if each is not None}


def _has_meta_tensors(model: nn.Module) -> bool:
    return has_parameters(model) or any(buffer.is_meta for buffer in model.buffers())


class counting_writes(TorchFunctionMode):
    """Inside, torch also counts the writes to a meta tensor that go through its `data`."""

    def __init__(self, takes_values: bool = False) -> None:
        """With `takes_values`, real values may be assigned to `data`, and are dropped."""
        super().__init__()
        self._takes_values = takes_values

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == Tensor.data.__get__ and args[0].is_meta:  # type: ignore[attr-defined]
            return args[0].detach()
        if func == Tensor.data.__set__ and args[0].is_meta:  # type: ignore[attr-defined]
            tensor, values = args
            if values is not tensor and values.dtype == tensor.dtype:  # and so it is no cast
                torch.autograd.graph.increment_version(tensor)
            if self._takes_values:
                return None
        return func(*args, **kwargs or {})


@contextlib.contextmanager
def _stand_ins(slots: Iterable[_Slot]) -> Iterator[dict[_Slot, Tensor]]:
    """Inside, new meta tensors take the place of these, so that no initialiser can change them."""
    twins: dict[int, Tensor] = {}
    placed, before = {}, []
    for module, name in slots:
        table = next(each for each in module_private.tensor_tables(module) if name in each)
        tensor = table[name]
        twin = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        twin = (
            nn.Parameter(twin, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else twin
        )
        table[name] = placed[module, name] = twins.setdefault(id(tensor), twin)
        before.append((table, name, tensor))
    try:
        with counting_writes(takes_values=True) if before else contextlib.nullcontext():
            yield placed
    finally:
        for table, name, tensor in before:
            table[name] = tensor


class FirstValues:
    """Fills the tensors of a model that are on the meta device, and leaves the others alone."""

    def __init__(self, model: nn.Module) -> None:
        """Refuses a model whose values cannot be known. It changes nothing."""
        self._names = {module: name for name, module in model.named_modules()}
        slots = {(m, name): t for m in self._names for name, t in _own_tensors(m).items()}
        self._blank = {slot: tensor for slot, tensor in slots.items() if tensor.is_meta}
        self._resets: dict[nn.Module, list[_Initialiser]] = {}
        self._inherited: dict[nn.Module, functools.partial[object]] = {}
        self._adapters: set[nn.Module] = set()
        self._doubtful: list[_Slot] = []
        self._originals: dict[_Slot, _Slot] = {}
        self._swapped: list[tuple[nn.Module, Tensor, Tensor]] = []
        if self._blank:
            self._find_initialisers(model, None, {})
            started = self._rehearse(slots)
            self._find_copies(model, started)

    def _describe(self, module: nn.Module) -> str:
        return f"{type(module).__name__} at {self._names[module] or 'the top of the model'!r}"

    def _find_initialisers(
        self, module: nn.Module, inherited: Any, adapter_configs: Mapping[str, Any]
    ) -> None:
        if not _has_meta_tensors(module):
            return
        # The convention of transformers, timm and nanoGPT, which apply it to every submodule.
        own = getattr(module, "_init_weights", None)
        if callable(own) and inspect.signature(own).parameters:
            inherited = own
        if inherited and module not in self._adapters:
            self._inherited[module] = functools.partial(inherited, module)
        # torch's attention has only the second.
        reset = getattr(module, "reset_parameters", None) or getattr(
            module, "_reset_parameters", None
        )
        self._resets[module] = [reset] if callable(reset) else []
        adapter_configs = vars(module).get("peft_config", adapter_configs)
        if adapters := list(filter(_has_meta_tensors, hugging_face.adapter_modules(module))):
            if (starts := hugging_face.adapter_initialisers(module, adapter_configs)) is None:
                raise ValueError(
                    f"The adapter of {self._describe(module)} is on the meta device, where only a "
                    "plain LoRA can get its first values. Call shardq8.load on the base model "
                    "first, and add the adapter after that, outside the meta device."
                )
            self._resets[module] = list(starts)
            self._adapters.update(inner for each in adapters for inner in each.modules())
        is_covered = self._resets[module] or inherited or module in self._adapters
        blank = [each for each in _own_tensors(module).values() if each.is_meta]
        if blank and not is_covered:
            way_out = "call shardq8.load before sharding"
            if not any(isinstance(each, nn.Parameter) for each in blank):  # files often lack these
                way_out = "under accelerate.init_empty_weights(), which keeps buffers real"
            raise ValueError(
                f"{self._describe(module)} has tensors on the meta device and no reset_parameters "
                f"method to fill them. Give it one, build the model on the CPU, or {way_out}."
            )
        for child in module.children():
            self._find_initialisers(child, inherited, adapter_configs)

    def _rehearse(self, slots: Mapping[_Slot, Tensor]) -> set[_Slot]:
        """Runs the initialisers on stand-ins. Returns the matrices that torch's layers start."""
        uncounted = set(self._adapters)
        with (
            torch.inference_mode(False),
            torch.no_grad(),
            torch.random.fork_rng(devices=[]),
            _stand_ins(slots) as twins,
        ):
            counts = []
            for calls in (self._resets, {m: [call] for m, call in self._inherited.items()}):
                for module, initialisers in calls.items():
                    try:
                        for initialise in initialisers:
                            initialise()
                    except Exception:  # it needs real values, and will raise again if it is wrong
                        uncounted.update(module.modules())
                counts.append({slot: module_private.writes_to(twins[slot]) for slot in self._blank})
        by_resets, by_all = counts
        holders = Counter(map(id, self._blank.values()))
        started = set()
        for slot, tensor in self._blank.items():
            module, name = slot
            if not by_all[slot]:  # or torch passed over it, as `orthogonal_` does on this device
                self._doubtful.append(slot)
            if module in uncounted or (writes := module_private.writes_to(tensor)) is None:
                continue
            most = (self._is_deferred(module) and by_resets[slot]) or by_all[slot] or math.inf
            if writes > most or hugging_face.is_marked_as_initialised(tensor):
                raise ValueError(
                    f"The {name!r} of {self._describe(module)} was given values on the meta "
                    "device, where they are lost. Load weights with shardq8.load, or with "
                    "load_state_dict(..., assign=True). Move code that sets first values into a "
                    "reset_parameters method, or build the model on the CPU."
                )
            homes = (str(getattr(reset, "__module__", "")) for reset in self._resets[module])
            is_torchs = any(home.startswith("torch.nn.") for home in homes)
            if is_torchs and by_resets[slot] and tensor.dim() > 1 and holders[id(tensor)] == 1:
                started.add(slot)
        return started

    def _is_deferred(self, module: nn.Module) -> bool:
        """Says whether `_init_weights` has yet to run, as transformers has it on this device."""
        inherited = self._inherited.get(module)
        is_transformers = inherited and hugging_face.is_model(
            getattr(inherited.func, "__self__", None)
        )
        return bool(is_transformers) and not hugging_face.is_marked_as_initialised(module)

    def _find_copies(self, model: nn.Module, started: set[_Slot]) -> None:
        is_written = {slot: bool(module_private.writes_to(self._blank[slot])) for slot in started}
        finder = _CopyFinder(model, is_written)
        for copy, original in [*hugging_face.trainable_copies(model), *finder.pairs([model])]:
            if original is None:
                raise ValueError(
                    f"{self._describe(copy)} was copied on the meta device, or moved there, and "
                    "nothing shows which module's values it should have. Make a copy after "
                    "sharding, build a new module under torch.device('meta'), or call shardq8.load "
                    "before sharding."
                )
            for ours, theirs in zip(copy.modules(), original.modules(), strict=False):
                for name in _own_tensors(ours):
                    if (ours, name) in self._blank and (theirs, name) in self._blank:
                        self._originals[ours, name] = theirs, name

    @torch.no_grad()
    def fill(self, modules: Iterable[nn.Module], device: torch.device) -> None:
        """Gives these modules memory and values. Inner ones must come first."""
        modules = list(modules)
        due = [module for module in modules if module in self._resets]
        for module in due:
            for tensor in _own_tensors(module).values():
                if tensor.is_meta:
                    # An element that no initialiser fills then shows in the first loss.
                    blank = math.nan if tensor.is_floating_point() else 0
                    real = torch.full(tensor.shape, blank, dtype=tensor.dtype, device=device)
                    self._swapped.append((module, tensor, give(module, tensor, real)))
        slots = ((module, name) for module in modules if due for name in _own_tensors(module))
        with _stand_ins([slot for slot in slots if slot not in self._blank]):
            for module in due:
                try:
                    with torch.device(device):  # the caller's default may still be meta
                        for reset in self._resets.pop(module):
                            reset()
                        if module in self._inherited:
                            self._inherited[module]()
                except (NotImplementedError, RuntimeError) as error:
                    error.add_note(
                        f"shardq8 was filling {self._describe(module)} from the meta device. Its "
                        "tensors that had values already are hidden meanwhile, to keep them."
                    )
                    raise
        # What an initialiser computes from a stand-in is itself on the meta device.
        for module in due:
            self._doubtful += [(module, n) for n, t in _own_tensors(module).items() if t.is_meta]

    @torch.no_grad()
    def finish(self) -> None:
        """Comes after every module has been filled. Call it on every rank."""
        for module, name in self._doubtful:
            if _is_blank(tensor := _own_tensors(module)[name]):
                kind = "weight" if isinstance(tensor, nn.Parameter) else "buffer"
                raise ValueError(
                    f"Nothing fills the {kind} {name!r} of {self._describe(module)}, which was "
                    "built on the meta device. Set it in that module's reset_parameters method, "
                    "build it with device='cpu', or call shardq8.load before sharding."
                )
        for (module, name), original in self._originals.items():
            while original in self._originals:
                original = self._originals[original]
            _own_tensors(module)[name].copy_(_own_tensors(original[0])[original[1]])

    def fill_all(self, device: torch.device) -> None:
        """Fills a model that is not being sharded. If that fails, it is left as it was."""
        try:
            self.fill(inner_first(next(iter(self._names))), device)
            self.finish()
        except BaseException:
            for swapped in self._swapped:
                module_private.swap(*swapped)
            raise


def give(module: nn.Module, tensor: Tensor, values: Tensor) -> Tensor:
    """Makes a module's tensor hold `values`. Returns a tensor that holds what it held before."""
    if isinstance(tensor, nn.Parameter) and not isinstance(values, nn.Parameter):
        values = nn.Parameter(values, requires_grad=False)
    values.requires_grad_(tensor.requires_grad)
    vars(values).update(vars(tensor) | vars(values))
    module_private.swap(module, tensor, values)
    return values


def _is_blank(tensor: Tensor) -> bool:
    if tensor.is_meta or not tensor.numel():
        return tensor.numel() > 0
    return bool(tensor.isnan().any() if tensor.is_floating_point() else (tensor == 0).all())


class _CopyFinder:
    """Finds the deep copies in a model, which no constructor has written to."""

    def __init__(self, model: nn.Module, is_written: Mapping[_Slot, bool]) -> None:
        self._writes: dict[nn.Module, list[bool]] = defaultdict(list)
        for (module, _), written in is_written.items():
            self._writes[module].append(written)
        self._is_all_copied = self._evidence(model) == {False}

    def _evidence(self, model: nn.Module) -> set[bool]:
        return {written for module in model.modules() for written in self._writes[module]}

    def pairs(self, path: Sequence[nn.Module]) -> Iterator[tuple[nn.Module, nn.Module | None]]:
        """Yields each outermost copy in the last module of `path`, and its original if known."""
        *above, module = path
        evidence = self._evidence(module)
        if evidence == {False}:
            if originals := self._nearest_originals(module, above):
                yield module, originals[0] if len(originals) == 1 else None
                return
            if self._is_list_of_clones(above):
                first = next(each for each in above[-1].children() if _is_like(each, module))
                yield from [] if first is module else [(module, first)]
                return
            if self._writes[module] or hugging_face.is_model(module):
                yield module, None
        # transformers starts each layer of a model afresh, however it was made.
        if False in evidence and not hugging_face.is_model(module):
            for child in module.children():
                yield from self.pairs([*path, child])

    def _nearest_originals(self, copy: nn.Module, above: Sequence[nn.Module]) -> list[nn.Module]:
        for parent in reversed(above):
            alike = [each for each in parent.modules() if _is_like(each, copy)]
            # What is made of clones was never written to either, but only a copy is frozen.
            trained = [each for each in alike if _is_trained(each) and not _is_trained(copy)]
            if found := [each for each in alike if True in self._evidence(each)] or trained:
                return found
        return []

    def _is_list_of_clones(self, above: Sequence[nn.Module]) -> bool:
        """Says whether the last of these is a stack like that of torch's TransformerEncoder."""
        stacks = nn.TransformerEncoder | nn.TransformerDecoder
        is_torchs = len(above) > 1 and isinstance(above[-2], stacks)
        return (
            bool(above)
            and isinstance(above[-1], nn.ModuleList)
            and (is_torchs or not self._is_all_copied)
        )


def _is_like(first: nn.Module, second: nn.Module) -> bool:
    def outline(model: nn.Module) -> list[object]:
        shapes = ((name, param.shape) for name, param in model.named_parameters())
        return [*map(type, model.modules()), *shapes]

    return type(first) is type(second) and outline(first) == outline(second)


def _is_trained(module: nn.Module) -> bool:
    return any(param.requires_grad for param in module.parameters())
