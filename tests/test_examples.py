import re
import shutil
import sys

import pytest

from tests import programs, ranks


def test_the_demo_trains_stops_and_resumes(tmp_path):
    text = tmp_path / "my $(text) 'file'.txt"
    text.write_text((programs.ROOT / "LICENSE").read_text())
    options = ("--text", text, "--runs", tmp_path, "--steps-per-epoch=4")
    output = programs.run(sys.executable, "examples/demo.py", *options)
    steps, losses = zip(*re.findall(r"up to (\d+): mean loss ([\d.]+)", output), strict=True)
    assert steps == ("4", "8", "12", "16")
    assert list(losses) == sorted(losses, key=float, reverse=True)
    assert "Restored all states" in output
    assert output.count("times smaller per rank") == 2


def test_torchrun_restarts_from_the_last_good_checkpoint(tmp_path):
    def options(name):
        return f"--checkpoint={tmp_path / name}", "--steps=6", "--save-every=2", "--stage=2"

    script, launcher = "examples/train_torchrun.py", programs.torchrun(2, "--max-restarts=1")
    crashed = programs.run(*launcher, script, *options("crashed"), "--crash-at=4")
    unbroken = ranks.run_script(script, 2, *options("unbroken"))
    assert "Resumed after step 2" in crashed
    assert re.findall("Step .*", crashed) == re.findall("Step .*", unbroken)
    assert "Step 6" in unbroken


def _version(diff, dropped):
    return "\n".join(line[1:] for line in diff.splitlines() if not line.startswith(dropped))


def test_the_ported_script_takes_over_a_run_of_the_original(tmp_path):
    page = (programs.ROOT / "docs/porting.md").read_text()
    diff = re.search(r"```diff\n(.*?)```", page, re.DOTALL)[1]
    shutil.copy(programs.ROOT / "examples/tiny_lm.py", tmp_path)

    def losses(dropped, steps):
        script = tmp_path / "train.py"
        script.write_text(_version(diff, dropped).replace("ckpt.pt", str(tmp_path / "ckpt.pt")))
        return list(map(float, re.findall(r"loss (.*)", ranks.run_script(script, 2, steps))))

    expected = losses("+", 6)
    (tmp_path / "ckpt.pt").unlink()
    assert len(expected) == 6
    assert losses("+", 2) + losses("-", 4) + losses("-", 6) == pytest.approx(expected, abs=2e-3)
