import fractions
import json
import os
import random
import zipfile
import zlib

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import shardq8
from shardq8.checkpoint.format import manifest
from shardq8.checkpoint.format.safetensors import DTYPES
from tests import ranks
from tests.checkpoint.common import assert_refused, both_layouts, needs_trust, sharded_run, snapshot
from tests.models import assert_identical, train


def _files(path):
    return sorted(path.iterdir()) if path.is_dir() else [path]


def _flip(content, index, bit=0):
    return content[:index] + bytes([content[index] ^ 1 << bit]) + content[index + 1 :]


@both_layouts
def test_any_flipped_bit_or_cut_is_caught_and_names_the_file(layout, tmp_path):
    path, live, chance = tmp_path / "ckpt", sharded_run(1, seed=1), random.Random(0)
    shardq8.save(path, *sharded_run(2), layout)
    for file in _files(path):
        whole = file.read_bytes()
        size = len(whole)
        places = [*range(30), *range(size - 60, size), *chance.sample(range(size), 100)]
        damaged = [_flip(whole, place, chance.randrange(8)) for place in places]
        cuts = [whole[:length] for length in (0, 1, size // 2, *range(size - 25, size))]
        for content in (*damaged, *cuts, whole + b"\0"):
            file.write_bytes(content)
            assert file.name in assert_refused(
                path, *live, "damaged|truncated|not valid|wrong|long|version"
            )
        file.write_bytes(whole)
    shardq8.load(path, *live)


def _damage_each_file(path, layout):
    live = sharded_run(1, seed=1)
    shardq8.save(path, *sharded_run(2), layout)
    for file in _files(path):
        whole = file.read_bytes()
        for content in (_flip(whole, len(whole) - 99), whole[:-99], None)[: 2 + path.is_dir()]:
            dist.barrier()
            if dist.get_rank() == 0:
                file.unlink() if content is None else file.write_bytes(content)
            dist.barrier()
            assert_refused(path, *live, file.name)
        if dist.get_rank() == 0:
            file.write_bytes(whole)


@both_layouts
def test_damage_raises_on_every_rank(layout, tmp_path):
    ranks.run(_damage_each_file, 3, tmp_path / "ckpt", layout)


def _misfits(path, layout):
    def build(widths=(70, 70), cls=torch.optim.AdamW, name="0"):
        module = nn.Sequential(nn.Linear(9, 9))
        module.add_module(f"layer{name}", nn.Linear(*widths))
        run = shardq8.shard(module, cls(module.parameters()))
        train(*run, 1)
        return run

    shardq8.save(path, *build(), layout)
    assert_refused(path, *build((35, 140)), r"ckpt.*layer0.weight.*\[70, 70\].*\[140, 35\]")
    assert_refused(path, *build(cls=torch.optim.Adam), "ckpt.*'adamw'.*'adam'")
    assert_refused(path, *build(name="1"), r"ckpt.*do not fit this model.*layer1.weight")
    shardq8.save(path, build()[0], None, layout)
    assert_refused(path, *build(), "only weights")


@both_layouts
def test_another_model_or_rule_changes_nothing(layout, tmp_path):
    ranks.run(_misfits, 2, tmp_path / "ckpt", layout)


def _different_files(folder):
    run = sharded_run(1)
    for rank in range(2):
        shardq8.save(folder / f"{rank}", *run, extra=rank)
    assert_refused(folder / f"{dist.get_rank()}", *run, "different checkpoints")


def test_ranks_must_load_the_same_checkpoint(tmp_path):
    ranks.run(_different_files, 2, tmp_path)


@both_layouts
def test_a_newer_format_asks_for_an_upgrade(layout, tmp_path, monkeypatch):
    run = sharded_run(1)
    with monkeypatch.context() as patch:
        patch.setattr("shardq8.optim.state.schema.FORMAT_VERSION", 2)
        shardq8.save(tmp_path / "ckpt", *run, layout)
    assert_refused(tmp_path / "ckpt", *run, "version 2.*upgrade")


@pytest.mark.parametrize("how", ["plain", "no checksums", "legacy", "compressed"])
def test_a_file_edited_with_torch_still_loads(how, tmp_path):
    path, saved, loaded = tmp_path / "ckpt", sharded_run(1), sharded_run(seed=1)
    shardq8.save(path, *saved)
    content = torch.load(path) | {"extra": "edited"}
    torch.serialization.set_crc32_options(how != "no checksums")
    try:
        torch.save(content, path, _use_new_zipfile_serialization=how != "legacy")
    finally:
        torch.serialization.set_crc32_options(True)
    if how == "compressed":
        with zipfile.ZipFile(path) as archive:
            records = {name: archive.read(name) for name in archive.namelist()}
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, record in records.items():
                archive.writestr(name, record)
    trust = {}
    if how == "legacy" and needs_trust(path):
        assert_refused(path, *loaded, "from before 1.6.*pass weights_only=False")
        trust = {"weights_only": False}
    assert shardq8.load(path, *loaded, **trust) == "edited"
    for run in (saved, loaded):
        train(*run, 1, first=1)
    assert_identical(snapshot(*loaded), snapshot(*saved))


def test_an_edited_file_is_held_to_the_checksums_of_its_records(tmp_path):
    path, run, chance = tmp_path / "ckpt", sharded_run(1), random.Random(0)
    shardq8.save(path, *run)
    torch.save(torch.load(path), path)
    whole, before, caught = path.read_bytes(), snapshot(*run), 0
    for place in (*chance.sample(range(len(whole)), 50), *range(len(whole) - 400, len(whole))):
        path.write_bytes(_flip(whole, place, chance.randrange(8)))
        try:
            shardq8.load(path, *run)  # padding and dates have no checksum, and no effect
        except shardq8.CheckpointError:
            caught += 1
        assert_identical(snapshot(*run), before)
    assert caught > 100


@both_layouts
def test_objects_are_unpickled_only_on_request(layout, tmp_path):
    run = sharded_run(1)
    shardq8.save(tmp_path / "ckpt", *run, layout, fractions.Fraction(1, 3))
    assert_refused(tmp_path / "ckpt", *run, "fractions.Fraction.*weights_only=False")
    assert shardq8.load(tmp_path / "ckpt", *run, weights_only=False) == fractions.Fraction(1, 3)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("fuzz") / "ckpt"
    module = nn.Linear(70, 70)
    run = shardq8.shard(module, torch.optim.AdamW(module.parameters()))
    train(*run, 1)
    shardq8.save(path, *run, "sharded")
    return path, (path / "manifest.json").read_text(), run


def _with_valid_checksum(document):
    document["crc32"] = zlib.crc32(json.dumps(document["content"], separators=(",", ":")).encode())
    return json.dumps(document).encode()


def _places(node):
    for key in node if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from _places(node[key])


_VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.floats()
    | st.integers(-2, 5000)
    | st.sampled_from([2**31, 2**62, 2**64, "../x", "/etc/passwd", "weight", "state", *DTYPES])
    | st.text(max_size=4),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=2)
    ),
    max_leaves=4,
)


@settings(derandomize=True, deadline=None, max_examples=500)
@given(st.lists(st.tuples(st.integers(0, 999), st.integers(0, 3), _VALUES), min_size=1, max_size=2))
def test_a_forged_manifest_is_refused_or_stays_within_its_files(folder, edits):
    path, text, run = folder
    document = json.loads(text)
    for place, action, value in edits:
        places = list(_places(document["content"]))
        node, key = places[place % len(places)]
        if action == 0:
            del node[key]
        elif action == 1 and isinstance(node, list):
            node.append(json.loads(json.dumps(node[key])))
        else:
            node[key] = value
    (path / "manifest.json").write_bytes(forged := _with_valid_checksum(document))
    before = snapshot(*run)
    try:
        contents = manifest.parse(forged)
        assert all(os.sep not in file.name for file in (contents.rest, *contents.files))
        claimed = sum(torch.Size(t.shape).numel() * t.itemsize for t in contents.tensors.values())
        assert claimed <= sum(file.size for file in contents.files)
        shardq8.load(path, *run)
    except shardq8.CheckpointError:
        assert_identical(snapshot(*run), before)


@pytest.mark.parametrize("name", ["../rest-00000000.pt", "/rest-00000000.pt", "rest-00000000.pt\n"])
def test_a_manifest_cannot_point_outside_its_folder(folder, name):
    document = json.loads(folder[1])
    document["content"]["rest"]["name"] = name
    with pytest.raises(shardq8.CheckpointError, match="the name"):
        manifest.parse(_with_valid_checksum(document))


@pytest.mark.parametrize("text", [b"", b"[" * 10**5, b"\xff\xfe\0", b"9" * 10**5, b"[]", b"null"])
def test_what_is_no_manifest_is_refused(text):
    with pytest.raises(shardq8.CheckpointError, match="manifest|JSON"):
        manifest.parse(text)
