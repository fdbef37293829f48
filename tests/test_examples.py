import re
import sys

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
