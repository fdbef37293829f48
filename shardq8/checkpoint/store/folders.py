"""Prepares, clears and removes a checkpoint's path. A user's own files are never deleted."""

import contextlib
import enum
import functools
import os
import re
from collections.abc import Iterable, Iterator
from typing import IO

from shardq8.checkpoint.store import atomic
from shardq8.checkpoint.store.location import Location
from shardq8.errors import CheckpointError

MANIFEST = "manifest.json"
MODEL_CONFIG = "config.json"
_DATA_FILE = re.compile(r"rank-\d+-([0-9a-f]{8})\.safetensors|rest-([0-9a-f]{8})\.pt")
_PENDING = re.compile(r"shardq8-([0-9a-f]{8})-pending-")
SIGNATURE = b'{"format":"shardq8"'


class WeightFiles(enum.Enum):
    """What a library calls the files of a model's weights."""

    TRANSFORMERS, DIFFUSERS = "model", "diffusion_pytorch_model"

    @property
    def single(self) -> str:
        return f"{self.value}.safetensors"

    @property
    def index(self) -> str:
        return f"{self.single}.index.json"

    def numbered(self, number: int, count: int) -> str:
        return f"{self.value}-{number:05}-of-{count:05}.safetensors"

    def is_numbered(self, name: str) -> bool:
        return bool(re.fullmatch(rf"{self.value}-\d{{5}}-of-\d{{5}}\.safetensors", name))


def is_data_file(name: str) -> bool:
    return _DATA_FILE.fullmatch(name) is not None


def pending_name(tag: str, name: str) -> str:
    """Returns the name under which the safetensors layout first writes one of its files."""
    return f"shardq8-{tag}-pending-{name}"


def _tag_of(name: str) -> str | None:
    """Returns the random tag that the files of one save share, or None for any other name."""
    found = _DATA_FILE.fullmatch(name) or _PENDING.match(name)
    return found[found.lastindex or 0] if found else None


def committed_tags(folder: Location, lists: Iterable[str] = (MANIFEST,)) -> set[str]:
    """Searches files that list others for tags, since parsing a large manifest takes seconds."""
    folder.refresh()
    text = ""
    for name in lists:
        with contextlib.suppress(FileNotFoundError):
            text += (folder / name).read().decode("latin-1")
    return {*_PENDING.findall(text), *(rank or rest for rank, rest in _DATA_FILE.findall(text))}


def version(location: Location) -> object:
    """Returns a value that changes whenever a save of a checkpoint to that path ends."""
    real = location.resolved()
    real.refresh()
    return real.path, (real / MANIFEST if real.is_folder() else real).version()


def _is_signed(manifest: Location) -> bool:
    return manifest.read(0, len(SIGNATURE)) == SIGNATURE


def _own_names(folder: Location, names: list[str]) -> list[str]:
    own = [name for name in names if is_data_file(name) or atomic.is_draft(name)]
    if MANIFEST in names and (own or _is_signed(folder / MANIFEST)):
        return [MANIFEST, *own]
    return own


def is_part(file: Location) -> bool:
    """Says whether this is one of a sharded checkpoint's files."""
    manifest = file.parent / MANIFEST
    ours = file.name == MANIFEST or is_data_file(file.name)
    return ours and manifest.is_file() and _is_signed(manifest)


def require_whole(file: Location) -> None:
    if is_part(file):
        raise CheckpointError(
            f"Cannot load {file}: it is one part of a sharded checkpoint. Pass its folder."
        )


def _refusal(folder: Location, foreign: set[str]) -> OSError:
    return FileExistsError(
        f"Cannot save to {folder}: it is a folder with other files in it, such as "
        f"{min(foreign)!r}. Choose another path."
    )


def _require_ordinary(target: Location) -> None:
    if target.is_special() and not target.is_link():
        raise FileExistsError(
            f"Cannot save to {target}: it is a device, a pipe or a socket, which the checkpoint "
            "would replace. Choose another path."
        )


def require_replaceable(target: Location) -> None:
    """Raises unless a file or a link can take the target's place without harm."""
    _require_ordinary(target)
    if target.is_link() or not target.is_folder():
        return
    names = target.names()
    if foreign := set(names) - set(_own_names(target, names)):
        raise _refusal(target, foreign)
    if not target.is_local:
        raise IsADirectoryError(f"Cannot safely turn the folder {target} into a file. Remove it.")


def writes_in_place(target: Location) -> bool:
    """Says whether a sharded save can go into the target, or must be moved there when whole."""
    target.refresh()
    target.require_bucket()
    _require_ordinary(target)
    if target.is_link() or not target.is_folder():
        if not target.is_local and target.is_file():
            raise FileExistsError(f"Cannot safely turn the file {target} into a folder. Remove it.")
        return not target.is_local
    names = target.names()
    own = _own_names(target, names)
    if MANIFEST not in own and (foreign := set(names) - set(own)):
        raise _refusal(target, foreign)
    return True


def remove(target: Location) -> None:
    if target.is_link() or not target.is_folder():
        target.delete()
        return
    names = target.names()
    own = _own_names(target, names)
    if target.is_local and len(own) == len(names):
        atomic.discard(target)
        return
    for name in own:  # the manifest is the first
        if not is_data_file(name):
            (target / name).delete()
    target.delete_files(list(filter(is_data_file, own)))
    if len(own) == len(names):
        target.delete()


def link(source: Location, target: Location) -> None:
    require_replaceable(target)
    target.parent.make_folder()
    with atomic.claiming(target) as draft:
        # A relative link starts from its real folder, which may be behind another link.
        start, end = (os.path.realpath(each.parent.path) for each in (target, source))
        os.symlink(os.path.relpath(os.path.join(end, source.name), start), draft.spare.path)
        atomic.publish(draft.spare, target)


def clear_around(target: Location) -> None:
    """Removes what killed saves left in the target, beside it and in its neighbours.

    Other jobs may be saving there meanwhile. What cannot be removed is left for the next save.
    """
    clear_inside(target, saving=True)
    with contextlib.suppress(OSError):
        for claim, its_target in atomic.abandoned(target.parent, target.name):
            # Until then the claim is what tells later saves to look inside.
            atomic.abort_stale_uploads(target.parent, functools.partial(atomic.is_claim_for, claim))
            if its_target is None or clear_inside(its_target):
                with contextlib.suppress(OSError):
                    atomic.discard(claim) if claim.is_local else claim.delete()
        atomic.remove_unclaimed_spares(target.parent)


def clear_inside(folder: Location, saving: bool = False) -> bool:
    """Removes the files that no save needs. Returns whether no save is under way there."""
    try:
        if folder.is_link() or not folder.is_folder():
            return True
        for claim, _ in atomic.abandoned(folder, MANIFEST if saving else None):
            atomic.abort_stale_uploads(folder, lambda name: bool(_tag_of(name)))
            claim.delete()
        # In this order. A save claims its tag before it writes, and its manifest is in place
        # before the claim is gone. So a tag that is in neither place will never be needed.
        tags = {name: tag for name in folder.names() if (tag := _tag_of(name))}
        claimed = atomic.claimed_tags(folder)
        of_models = [MODEL_CONFIG, *(each.index for each in WeightFiles)]
        lists = [MANIFEST, *of_models * any(map(_PENDING.match, tags))]
        needed = claimed | committed_tags(folder, lists)
        folder.delete_files([name for name, tag in tags.items() if tag not in needed])
    except OSError:
        return False
    return not claimed


@contextlib.contextmanager
def replacing_with_file(target: Location) -> Iterator[IO[bytes]]:
    """Yields a file to write, which takes the target's place if the block succeeds."""
    target.parent.make_folder()
    require_replaceable(target)
    clear_around(target)
    with atomic.claiming(target) as draft:
        if target.is_on_s3:
            with atomic.uploading(target) as file:
                yield file
            return
        with draft.create(like=target) as file:
            yield file
        draft.publish()


def claim_folder(target: Location, in_place: bool, claims: contextlib.ExitStack) -> atomic.Draft:
    """Begins a save of several files, and returns the draft of its manifest.

    Unless it writes `in_place`, the draft lies in a hidden folder, which the caller publishes.
    The files that are no longer needed go when `claims` closes.
    """
    folder = target
    (target if in_place else target.parent).make_folder()
    clear_around(target)
    if not in_place:
        folder = claims.enter_context(atomic.claiming(target)).spare
        folder.make_folder()
    elif target.parent.path:
        # After a kill this tells saves to other names to look inside. The parent may be read-only.
        with contextlib.suppress(OSError):
            claims.enter_context(atomic.claiming(target))
    claims.callback(clear_inside, target)
    return claims.enter_context(atomic.claiming(folder / MANIFEST))
