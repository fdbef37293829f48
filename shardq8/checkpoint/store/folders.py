"""Which folders are ours to overwrite or remove. A user's own files are never deleted."""

import os
import re

from shardq8.checkpoint.store import atomic, location
from shardq8.checkpoint.store.location import Location
from shardq8.errors import CheckpointError

MANIFEST = "manifest.json"
_DATA_FILE = re.compile(r"rank-\d+-([0-9a-f]{8})\.safetensors|rest-([0-9a-f]{8})\.pt")
SIGNATURE = b'{"format":"shardq8"'


def tag_of(name: str) -> str | None:
    """What the files of one sharded save have in common. None for any other name."""
    found = _DATA_FILE.fullmatch(name)
    return (found[1] or found[2]) if found else None


def is_data_file(name: str) -> bool:
    return tag_of(name) is not None


def committed_tags(folder: Location) -> set[str]:
    """Those in the manifest. It is only searched, since parsing a large one takes seconds."""
    folder.refresh()
    try:
        text = (folder / MANIFEST).read()
    except FileNotFoundError:
        return set()
    return {rank or rest for rank, rest in _DATA_FILE.findall(text.decode("latin-1"))}


def _is_signed(manifest: Location) -> bool:
    return manifest.read(0, len(SIGNATURE)) == SIGNATURE


def _own_names(folder: Location, names: list[str]) -> list[str]:
    own = [name for name in names if is_data_file(name) or atomic.is_draft(name)]
    if MANIFEST in names and (own or _is_signed(folder / MANIFEST)):
        return [MANIFEST, *own]
    return own


def is_part(file: Location) -> bool:
    """Whether it is one of a sharded checkpoint's files."""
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
    """For putting a file or a link where there may be a folder."""
    _require_ordinary(target)
    if target.is_link() or not target.is_folder():
        return
    names = target.names()
    if foreign := set(names) - set(_own_names(target, names)):
        raise _refusal(target, foreign)
    if not target.is_local:
        raise IsADirectoryError(f"Cannot safely turn the folder {target} into a file. Remove it.")


def writes_in_place(target: Location) -> bool:
    """For a sharded save. Otherwise it is written beside the target, and moved there."""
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
        # The way leads from where the link really lies, which may be behind another link.
        start, end = (os.path.realpath(each.parent.path) for each in (target, source))
        os.symlink(os.path.relpath(os.path.join(end, source.name), start), draft.spare.path)
        location.publish(draft.spare, target)
