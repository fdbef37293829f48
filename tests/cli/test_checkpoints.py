import fractions
import json
import os

import pytest
import safetensors.torch
import torch

import shardq8
from shardq8.cli import main
from tests import ranks
from tests.checkpoint.common import both_layouts, sharded_run, snapshot
from tests.models import Awkward, assert_identical, train


def _save(path, layout):
    shardq8.save(path, *sharded_run(2), layout, {"note": 1})


@pytest.fixture(scope="module", params=["single", "sharded"])
def saved(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("cli") / request.param
    ranks.run(_save, 2, path, request.param)
    return path


def test_inspect_reports_what_was_saved(saved, capsys):
    assert main(["inspect", str(saved), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    model, optimizer = sharded_run(2)
    assert (report["layout"], report["version"], report["step"]) == (saved.name, 1, 2)
    assert report["checksums"] == "verified"
    assert report["weight_bytes"] == sum(t.nbytes for t in (*model.parameters(), *model.buffers()))
    codecs = report["optimizers"][0]["codecs"]
    assert {name: sums["tensors"] for name, sums in codecs.items()} == {"lattice": 4, "fp32": 3}
    assert sum(sums["bytes"] for sums in codecs.values()) == shardq8.state_size(optimizer).bytes
    assert main(["inspect", str(saved)]) == 0
    assert "lattice" in capsys.readouterr().out


@both_layouts
def test_convert_between_layouts_keeps_every_bit(saved, layout, tmp_path):
    assert main(["convert", str(saved), str(tmp_path / "out"), "--to", layout]) == 0
    assert (tmp_path / "out").is_dir() == (layout == "sharded")
    loaded = sharded_run(seed=1)
    assert shardq8.load(tmp_path / "out", *loaded) == {"note": 1}
    train(*loaded, 1, first=2)
    assert_identical(snapshot(*loaded), snapshot(*sharded_run(3)))


@pytest.mark.parametrize("to", ["single", "safetensors"])
@pytest.mark.parametrize("on_a_terminal", [False, True])
def test_only_a_terminal_gets_progress_bars(
    saved, to, on_a_terminal, tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr("sys.stderr.isatty", lambda: on_a_terminal)
    assert main(["convert", str(saved), str(tmp_path / "out"), "--to", to]) == 0
    drawn = capsys.readouterr().err
    assert "writing: 100%" in drawn if on_a_terminal else drawn == ""


def test_convert_to_torch_resumes_without_shardq8(saved, tmp_path):
    assert main(["convert", str(saved), str(tmp_path / "out"), "--to", "torch"]) == 0
    content, module = torch.load(tmp_path / "out", weights_only=True), Awkward()
    optimizer = torch.optim.AdamW(module.parameters())
    module.load_state_dict(content["state_dict"])
    optimizer.load_state_dict(content["optimizer_states"][0])
    train(module, optimizer, 1, first=2)
    torch.testing.assert_close(module.state_dict(), sharded_run(3)[0].module.state_dict())


def test_convert_to_safetensors_gives_the_weights(saved, tmp_path):
    assert main(["convert", str(saved), str(tmp_path / "out"), "--to", "safetensors"]) == 0
    weights = safetensors.torch.load_file(tmp_path / "out/model.safetensors")
    assert_identical(weights, sharded_run(2)[0].module.state_dict())


def test_convert_to_safetensors_takes_a_bare_state_dict(tmp_path):
    source, out = tmp_path / "bare", tmp_path / "weights.safetensors"
    torch.save(weights := Awkward().state_dict(), source)
    assert main(["convert", str(source), str(out), "--to", "safetensors"]) == 0
    assert_identical(safetensors.torch.load_file(out), weights)


def test_healthy_files_of_other_kinds_are_not_called_damaged(tmp_path, capsys):
    safetensors.torch.save_file({"weight": torch.ones(2)}, tmp_path / "weights")
    (tmp_path / "pointer").write_text("version https://git-lfs.github.com/spec/v1\nsize 12\n")
    for name, advice in (("weights", "shardq8.load(path, model)"), ("pointer", "git lfs pull")):
        assert main(["inspect", str(tmp_path / name)]) == 1
        assert advice in capsys.readouterr().err


def test_convert_replaces_a_file_only_with_force(saved, tmp_path, capsys):
    (tmp_path / "out").write_text("mine")
    command = ["convert", str(saved), str(tmp_path / "out"), "--to", "single"]
    assert main(command) == 1
    assert "--force" in capsys.readouterr().err
    assert (tmp_path / "out").read_text() == "mine"
    assert main([*command, "--force"]) == 0


def test_convert_never_replaces_a_checkpoint_by_its_weights(saved, capsys):
    assert main(["convert", str(saved), str(saved), "--to", "safetensors", "--force"]) == 1
    assert "another output" in capsys.readouterr().err
    assert main(["inspect", str(saved)]) == 0


def test_errors_are_one_line_of_plain_text(tmp_path, capsys):
    path = tmp_path / "a\x1b[2J\nb"
    assert main(["inspect", str(path)]) == 1
    path.write_text("not a checkpoint")
    assert main(["inspect", str(path)]) == 1
    shardq8.save(path, *sharded_run(1), extra=fractions.Fraction(1))
    assert main(["inspect", str(path)]) == 1
    missing, damaged, untrusted = capsys.readouterr().err.splitlines()
    assert "not found" in missing
    assert "no torch file" in damaged
    assert "--trust" in untrusted
    assert main(["inspect", str(path), "--trust"]) == 0
    assert "\x1b" not in capsys.readouterr().out + missing + damaged


def test_check_passes_with_a_compiler(capsys):
    assert main(["check"]) == 0
    output = capsys.readouterr().out
    assert torch.__version__.partition("+")[0] in output
    assert "cpu: the fused cpu back end" in output
    assert output.count(" ok") >= 9


def test_check_says_why_it_would_fall_back(monkeypatch, capsys):
    monkeypatch.setenv("CXX", os.devnull)
    assert main(["check"]) == 1
    assert "reference back end, because the C++ compiler" in capsys.readouterr().out


def test_a_part_of_a_folder_is_not_called_damaged(tmp_path, capsys):
    _save(tmp_path / "folder", "sharded")
    for part in (tmp_path / "folder").iterdir():
        assert main(["inspect", str(part)]) == 1
        assert "Pass its folder" in capsys.readouterr().err
    for name in ("manifest.json", "rest-20260101.pt"):  # elsewhere these are names like any other
        _save(tmp_path / name, "single")
        assert main(["inspect", str(tmp_path / name)]) == 0
