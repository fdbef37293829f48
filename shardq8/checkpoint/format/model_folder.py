"""Writes weights as `from_pretrained` reads them, into a folder that may hold the user's files.

The files have fixed names, so they cannot all be replaced in one step. They are first written
under pending names. Replacing the index, or the config if that changes too, then switches the
folder to the pending files in one step. Only after that do they get their usual names.
"""

import contextlib
import json
import math
import re
from collections.abc import Callable, Iterator, Mapping
from typing import IO

from torch import Tensor

from shardq8 import _on_disk, _rowmajor
from shardq8._log import log
from shardq8._on_disk import OnDisk
from shardq8.checkpoint.format import safetensors
from shardq8.checkpoint.store import atomic, folders
from shardq8.checkpoint.store.folders import MODEL_CONFIG, WeightFiles
from shardq8.checkpoint.store.location import Location

ADAPTER_WEIGHTS, ADAPTER_CONFIG = "adapter_model.safetensors", "adapter_config.json"
DEFAULT_FILE_SIZE = "5GB"
CHUNK_BYTES = 1 << 24
_WEIGHTS_FILE = "transformers_weights"  # the key by which a config overrides the usual names
DIFFUSERS_CLASS = "_class_name"  # the key by which a config of diffusers names its model
_PROVENANCE = ("_name_or_path", "_diffusers_version")
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 2**10, "mi": 2**20, "gi": 2**30}

Weight = Tensor | OnDisk
Progress = Callable[[int], object]
"""It is called with the number of bytes in each chunk that is written."""


def file_bytes(size: int | float | str) -> int:
    found = re.fullmatch(r"(\d+\.?\d*) ?([kmg]i?|)b?", str(size).strip().lower())
    if not found or (count := int(float(found[1]) * _UNITS[found[2]])) < 1:
        raise ValueError(f"max_shard_size takes bytes, or a size like '5GB', not {size!r}.")
    return count


def size_of(weight: Weight) -> int:
    return math.prod(weight.shape) * weight.dtype.itemsize


def chunk_ranges(weight: Weight) -> Iterator[tuple[int, int]]:
    return _rowmajor.spans(0, math.prod(weight.shape), CHUNK_BYTES // weight.dtype.itemsize)


def in_file_order(weights: Mapping[str, Weight]) -> dict[str, Weight]:
    """Sorts the widest elements first, as the files do to keep each tensor aligned."""
    return dict(sorted(weights.items(), key=lambda item: -item[1].dtype.itemsize))


def entries(
    weights: Mapping[str, Weight], progress: Progress = lambda _: None
) -> list[safetensors.Entry]:
    def entry(name: str, weight: Weight) -> safetensors.Entry:
        def chunks() -> Iterator[Tensor]:
            for start, stop in chunk_ranges(weight):
                yield _on_disk.read(weight, start, stop)
                progress((stop - start) * weight.dtype.itemsize)

        return safetensors.Entry(name, weight.dtype, weight.shape, chunks())

    return [entry(*each) for each in in_file_order(weights).items()]


def has_weights(folder: Location, names: WeightFiles) -> bool:
    return (folder / names.single).is_file() or (folder / names.index).is_file()


def write(
    target: Location,
    weights: Mapping[str, Weight] | None,
    small_files: Mapping[str, bytes],
    most_bytes: int = 0,
    names: WeightFiles = WeightFiles.TRANSFORMERS,
    progress: Progress = lambda _: None,
) -> None:
    """Puts the weights, in files of up to `most_bytes`, and the other files into the folder."""
    target = target.resolved()
    _require_usable(target)
    if weights is not None:
        _require_no_rival(target, names)
    files = {} if weights is None else _divide(weights, most_bytes, names)
    with contextlib.ExitStack() as claims:
        draft = folders.claim_folder(target, True, claims)
        change = _Change(target, draft.tag, names)
        # An object store renames by copying, which is needless while no older file is in the way.
        is_direct = len(files) > 1 and not target.is_local and not change.numbered_files()
        for name, its_weights in files.items():
            with change.create(name, is_direct) as file:
                safetensors.write(entries(its_weights, progress), file, checksums=False)
        for name, content in small_files.items():
            with change.create(name) as file:
                file.write(content)
        target.sync()
        with atomic.one_at_a_time(target):
            draft.require_claim()
            change.commit(files, small_files)


def _require_usable(target: Location) -> None:
    target.refresh()
    if target.is_file() or target.is_special():
        raise NotADirectoryError(
            f"Cannot save to {target}: the safetensors layout is a folder, and this is a file. "
            "Choose another path."
        )
    if target.is_folder() and any(map(folders.is_data_file, target.names())):
        raise FileExistsError(
            f"Cannot save to {target}: it holds a sharded checkpoint. Choose another path."
        )


def _require_no_rival(target: Location, names: WeightFiles) -> None:
    """The other library's `from_pretrained` would go on reading its old weights."""
    for other in set(WeightFiles) - {names}:
        if has_weights(target, other):
            raise FileExistsError(
                f"Cannot save to {target}: it holds a model in {other.name.lower()}' files, which "
                "these weights would not replace. Save that kind of model, or choose another path."
            )


def _divide(
    weights: Mapping[str, Weight], most_bytes: int, names: WeightFiles
) -> dict[str, dict[str, Weight]]:
    """Returns the weights of each file. One that is too large gets a file to itself."""
    files: list[dict[str, Weight]] = [{}]
    filled = 0
    for name, weight in in_file_order(weights).items():
        if files[-1] and filled + size_of(weight) > most_bytes:
            files.append({})
            filled = 0
        files[-1][name] = weight
        filled += size_of(weight)
    if len(files) == 1:
        return {names.single: files[0]}
    return {names.numbered(number, len(files)): each for number, each in enumerate(files, 1)}


class _Change:
    """The new files of one save, and the order in which they replace the old ones."""

    def __init__(self, folder: Location, tag: str, names: WeightFiles) -> None:
        self._folder, self._tag, self._names = folder, tag, names
        self._written: dict[str, Location] = {}

    def numbered_files(self) -> list[str]:
        return list(filter(self._names.is_numbered, self._folder.names()))

    def _pending(self, name: str) -> Location:
        return self._folder / folders.pending_name(self._tag, name)

    def create(
        self, name: str, is_direct: bool = False
    ) -> contextlib.AbstractContextManager[IO[bytes]]:
        self._written[name] = self._folder / name if is_direct else self._pending(name)
        return self._written[name].create(like=self._folder / name)

    def commit(
        self, files: Mapping[str, Mapping[str, Weight]], small_files: Mapping[str, bytes]
    ) -> None:
        folder, single, index = self._folder, self._names.single, self._names.index
        folder.refresh()
        can_redirect = bool(files) and self._names is WeightFiles.TRANSFORMERS
        is_redirected = can_redirect and self._redirect_config(files, small_files.get(MODEL_CONFIG))
        for name in filter(_is_config, () if can_redirect else small_files):
            self._withdraw_config(name, small_files[name])
        if len(files) > 1:
            if has_index := (folder / index).is_file():
                self._put(index, _index(files, self._written))
            for name in files:
                self._place(name, keep=has_index or is_redirected)
            self._put(index, _index(files, {name: folder / name for name in files}))
            folder.delete_files([single] * (folder / single).is_file())  # it may be preferred
        elif files:
            self._place(single, keep=is_redirected)
            folder.delete_files([index] * (folder / index).is_file())
        for name in sorted(self._written.keys() - files.keys(), key=_is_config):
            self._place(name, keep=False)
        if files:
            folder.delete_files([name for name in self.numbered_files() if name not in files])

    def _redirect_config(
        self, files: Mapping[str, Mapping[str, Weight]], new: bytes | None
    ) -> bool:
        """Where the config changes too, switches to the new one and its weights in one step."""
        place = self._folder / MODEL_CONFIG
        if not place.is_file() or (old := place.read()) == new:
            return False
        before = _as_dict(old)
        if new is None:  # the config stays, but must not go on naming other weights
            if before.pop(_WEIGHTS_FILE, None) is None:
                return False
            with self.create(MODEL_CONFIG) as file:
                file.write(new := _as_json(before))
        elif "model_type" not in before:
            self._keep_users_config(old)
        first = self._written.get(self._names.single) or self._pending(self._names.index)
        if len(files) > 1:
            with first.create() as file:
                file.write(_index(files, self._written))
        self._put(MODEL_CONFIG, _as_json(_as_dict(new) | {_WEIGHTS_FILE: first.name}))
        return True

    def _withdraw_config(self, name: str, new: bytes) -> None:
        """New weights under an old config could load without an error, as at the wrong scale."""
        place = self._folder / name
        if place.is_file() and _settings(old := place.read()) != _settings(new):
            if name == MODEL_CONFIG and DIFFUSERS_CLASS not in _as_dict(old):
                self._keep_users_config(old)
            place.delete()

    def _keep_users_config(self, content: bytes) -> None:
        self._put(kept := f"{MODEL_CONFIG}.previous-{self._tag}", content)
        place = self._folder / MODEL_CONFIG
        log.warning("%s was no model's config. It has been kept as %s.", place, kept)

    def _put(self, name: str, content: bytes) -> None:
        with (draft := self._pending("next")).create(like=self._folder / name) as file:
            file.write(content)
        atomic.publish(draft, self._folder / name)

    def _place(self, name: str, keep: bool) -> None:
        """Gives a file its usual name. With `keep` it is still found under its pending one."""
        written, final = self._written[name], self._folder / name
        if written != final and keep:
            atomic.publish_copy(written, self._pending("next"), final)
        elif written != final:
            atomic.publish(written, final)


def _is_config(name: str) -> bool:
    """These come last, so that a first save loads only once it is whole."""
    return name in (MODEL_CONFIG, ADAPTER_CONFIG)


def _index(files: Mapping[str, Mapping[str, Weight]], places: Mapping[str, Location]) -> bytes:
    weights = [weight for each in files.values() for weight in each.values()]
    count = sum(math.prod(weight.shape) for weight in weights)
    totals = {"total_parameters": count, "total_size": sum(map(size_of, weights))}
    names = {name: places[file].name for file, each in files.items() for name in each}
    return _as_json({"metadata": totals, "weight_map": names})


def _as_json(content: object) -> bytes:
    return (json.dumps(content, indent=2, sort_keys=True) + "\n").encode()


def _as_dict(text: bytes) -> dict[str, object]:
    try:
        return content if isinstance(content := json.loads(text), dict) else {}
    except (RecursionError, ValueError):
        return {}


def _settings(text: bytes) -> dict[str, object]:
    """Leaves out what does not change the model, and the order of PEFT's sets, which varies."""
    items = [each for each in _as_dict(text).items() if each[0] not in _PROVENANCE]
    is_adapter = any(key == "peft_type" for key, _ in items)
    return {k: sorted(map(repr, v)) if is_adapter and isinstance(v, list) else v for k, v in items}
