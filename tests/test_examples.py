import re
import sys

from tests import programs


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
    def train(name, *options):
        arguments = (f"--checkpoint={tmp_path / name}", "--steps=6", "--save-every=2", "--stage=2")
        launcher = programs.torchrun(2, "--max-restarts=1")
        return programs.run(*launcher, "examples/train_torchrun.py", *arguments, *options)

    crashed, unbroken = train("crashed", "--crash-at=4"), train("unbroken")
    assert "Resumed after step 2" in crashed
    assert re.findall("Step .*", crashed) == re.findall("Step .*", unbroken)
    assert "Step 6" in unbroken
