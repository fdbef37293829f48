"""Whatever a file holds, the command soon gives an answer or one line, in little memory."""

import copy
import json
import pickle
import random
import resource
import struct
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from torch import nn

import shardq8
from shardq8.checkpoint import save
from shardq8.cli import main
from shardq8.comm.group import Group

COMMANDS = [
    "inspect FILE",
    "plan FILE --memory 1G",
    *(
        f"convert FILE OUT --force --to {to}"
        for to in ("single", "sharded", "torch", "safetensors")
    ),
]


@pytest.fixture
def run(tmp_path, capsys):
    """Returns the line of the error, or None."""

    def run(command):
        paths = {"FILE": str(tmp_path / "file"), "OUT": str(tmp_path / "out")}
        status = main([paths.get(word, word) for word in command.split()])
        lines = capsys.readouterr().err.splitlines()
        assert len(lines) == status, (command, lines)
        assert all(line.isprintable() and len(line) < 1200 for line in lines)
        return lines[0] if lines else None

    # A walk that has lost its bound then ends with an error, and spares the machine.
    before = resource.getrlimit(resource.RLIMIT_AS)
    if sys.platform == "linux":
        used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + (2 << 30), before[1]))
    yield run
    resource.setrlimit(resource.RLIMIT_AS, before)


def _write_pickle(path, operations):
    """Python could not hash, or would not nest, what some of these hold."""
    torch.save(None, path)
    with zipfile.ZipFile(path) as archive:
        records = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in records.items():
            is_pickle = name.endswith("data.pkl")
            archive.writestr(name, b"\x80\x02" + operations + b"." if is_pickle else content)


_DOUBLED = b"q\x00h\x00" + pickle.TUPLE2
PICKLES = {
    "over 100 deep": b"]" * 5000 + pickle.APPEND * 4999,
    "nests containers": b"})" + pickle.TUPLE1 * 200_000 + b"N" + pickle.SETITEM,
    "repeats shared": b")" + _DOUBLED * 60,
    "too often": b"})" + _DOUBLED * 60 + b"N" + pickle.SETITEM,
    "unpack to 4,000": b"N" * 4_000_000,
    "unpack to 1,099": b"cbuiltins\nbytearray\n\x8a\x06\0\0\0\0\0\x01" + pickle.TUPLE1 + b"R",
}


@pytest.mark.parametrize("cause", PICKLES)
def test_a_pickle_beyond_the_limits_is_not_loaded(cause, run, tmp_path):
    _write_pickle(tmp_path / "file", PICKLES[cause])
    for command in COMMANDS[:2]:
        assert cause in run(command)


@pytest.mark.parametrize("layout", ["sharded", "old"])
def test_the_limits_hold_in_other_layouts_until_the_file_is_trusted(layout, run, tmp_path):
    content = {"state_dict": {"w": torch.ones(2)}}
    for _ in range(150):
        content = {"state_dict": content}
    if layout == "old":
        torch.save(content, tmp_path / "file", _use_new_zipfile_serialization=False)
    else:
        save.write(content, tmp_path / "file", Group(alone=True), "sharded", [])
    for command in COMMANDS[:3]:
        assert "pass --trust" in run(command)
        assert run(f"{command} --trust") is None


def test_a_tensor_that_repeats_its_memory_is_not_written_out(run, tmp_path):
    torch.save({"state_dict": {"w": torch.ones(1).expand(2**20, 2**20)}}, tmp_path / "file")
    for command in COMMANDS[2:]:
        assert "unpack to" in run(command)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["to_sparse", "to_sparse_csr", "meta"])
def test_tensors_without_dense_memory(kind, run, tmp_path):
    weight = torch.eye(4, device="meta") if kind == "meta" else getattr(torch.eye(4), kind)()
    torch.save({"state_dict": {"w\x1b[2J": weight}}, tmp_path / "file")
    assert [run(command) for command in COMMANDS[:-1]] == [None] * 5
    assert "safetensors cannot hold" in run(COMMANDS[-1])


@pytest.mark.parametrize("shape", [[2**62] * 200_000, [2**62] * 64, [0, -1], "ab", [1e400]])
def test_odd_shapes_in_safetensors(shape, run, tmp_path):
    header = json.dumps({"w": {"dtype": "F32", "shape": shape}}).encode()
    (tmp_path / "file").write_bytes(struct.pack("<Q", len(header)) + header)
    assert "damaged" in run(COMMANDS[1])


@pytest.mark.parametrize("text", ["[" * 100_000, '{"global_step": Infinity}', "\0", ""], ids=len)
def test_a_bad_trainer_state(text, run, tmp_path):
    state = tmp_path / "file/trainer_state.json"
    state.parent.mkdir()
    state.write_text(text) if text else state.mkdir()
    assert all(map(run, COMMANDS))


def _places(node):
    for key, value in node.items() if isinstance(node, dict) else enumerate(node):
        yield node, key
        if isinstance(value, dict | list):
            yield from _places(value)


@pytest.mark.filterwarnings("ignore")
def test_any_value_in_any_place_of_a_checkpoint(run, tmp_path):
    model = nn.Linear(64, 64)
    optimizer = shardq8.AdamW8bit(model.parameters())
    model(torch.ones(64)).sum().backward()
    optimizer.step()
    whole = {"state_dict": dict(model.state_dict()), "optimizer_states": [optimizer.state_dict()]}
    odd = [None, "\x1b\n" * 9000, -1, 1e400, 10**5000, [], {}, [2**62] * 9000, ["a", 2**40], {1: 2}]
    odd += [
        torch.eye(2).to_sparse(),
        torch.ones(3, device="meta"),
        torch.ones(2, dtype=torch.cfloat),
    ]
    for seed in range(40):
        rng, content = random.Random(seed), copy.deepcopy(whole)
        holder, key = rng.choice(list(_places(content)))
        holder[key] = rng.choice(odd)
        torch.save(content, tmp_path / "file")
        for command in COMMANDS:
            run(command)


@pytest.mark.parametrize(
    ("typed", "clean"),
    [
        ("7b --memory 24G --dtype bfloat16", "7B --memory 24GB --dtype bf16"),
        ("7bn --memory 24g --dtype BF16", "7B --memory 24GB --dtype bf16"),
        ("7B --memory 80Gi --dtype float32", "7B --memory 80GiB --dtype fp32"),
        ("7B --memory 81920Mi --dtype torch.float16", "7B --memory 80GiB --dtype fp16"),
        ("7B --memory 24000M --dtype FP16-mixed", "7B --memory 24GB --dtype 16-mixed"),
    ],
)
def test_what_people_type_means_the_clean_form(typed, clean, capsys):
    printed = [(main(["plan", *each.split()]), capsys.readouterr().out) for each in (typed, clean)]
    assert printed[0] == printed[1]
    assert printed[0][0] == 0


def test_an_unknown_argument_stays_text(capsys):
    with pytest.raises(SystemExit):
        main(["plan", "7B", "--memory=1G", "\x1b[2J"])
    assert "\x1b" not in capsys.readouterr().err
