"""A local path names the file that `open` would give for it."""

import os
import random
import stat

import pytest
import torch
from torch import nn

import shardq8
from shardq8.checkpoint.store import folders
from shardq8.checkpoint.store.location import Location
from tests.checkpoint.common import both_layouts


@pytest.fixture
def maze(tmp_path, monkeypatch):
    root = tmp_path / "1/2/3/4/5/6"
    for folder in ("a/b", "b/a/b"):
        (root / folder).mkdir(parents=True)
    (root / "file").write_text("the user's")
    links = {"link": "b/a/b", "a/link": root / "b/a", "b/link": "../link", "a/b/link": ".."}
    for name, target in links.items():
        (root / name).symlink_to(target)
    monkeypatch.chdir(root)
    return root


def test_random_paths_lead_where_open_leads(maze):
    chance, outcomes = random.Random(0), set()
    for number in range(400):
        parts = chance.choices(["a", "b", "link", "link", "..", "..", ".", "", "file"], k=4)
        start = chance.choice([".", str(maze), f"file://{maze}"])
        path = "/".join([start, *parts, f"name{number}"])
        try:
            with open(path.removeprefix("file://"), "w") as file:
                file.write(path)
        except FileNotFoundError:
            continue  # a save would make the folder
        except NotADirectoryError:
            outcomes.add("refused")
            with pytest.raises(NotADirectoryError):
                shardq8.save(path, nn.Linear(2, 2))
        else:
            outcomes.add("surprising" if not os.path.exists(os.path.normpath(file.name)) else "")
            assert Location.of(path).read().decode() == path
    assert outcomes == {"refused", "surprising", ""}


@both_layouts
def test_a_save_through_a_link_and_back_leaves_the_namesake_alone(maze, layout):
    model = nn.Linear(2, 2)
    shardq8.save("link/../file", model, layout=layout, extra="saved")
    assert (maze / "file").read_text() == "the user's"
    for path in ("link/../file", b"link/../file", maze / "b/a/file"):
        assert shardq8.load(path, model) == "saved"


def test_a_name_with_a_url_in_it_is_local(maze):
    shardq8.save("runs/https://host/ckpt", nn.Linear(2, 2), extra="saved")
    assert torch.load("runs/https://host/ckpt")["extra"] == "saved"


def test_a_link_made_behind_another_link_leads_to_its_source(maze):
    folders.link(Location.of("file"), Location.of("link/last"))
    assert (maze / "link/last").read_text() == "the user's"


@both_layouts
def test_a_pipe_or_device_is_not_replaced(maze, layout):
    os.mkfifo("pipe")
    with pytest.raises(FileExistsError, match="a device, a pipe or a socket"):
        shardq8.save("pipe", nn.Linear(2, 2), layout=layout)
    assert stat.S_ISFIFO(os.stat("pipe").st_mode)


def test_a_private_file_stays_private(maze):
    os.chmod("file", 0o600)
    shardq8.save("file", nn.Linear(2, 2))
    assert stat.S_IMODE(os.stat("file").st_mode) == 0o600
