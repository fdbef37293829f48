"""Runs the script that docs/torchrun.md ports, before and after its changes."""

import re
import shutil

import pytest

from tests import programs, ranks
from tests.docs.pages import blocks, text_of


def _version(diff, dropped):
    return "\n".join(line[1:] for line in diff.splitlines() if not line.startswith(dropped))


def test_the_ported_script_takes_over_a_run_of_the_original(tmp_path):
    (diff,) = (block.code for block in blocks(text_of("torchrun.md"), "diff"))
    shutil.copy(programs.ROOT / "examples/tiny_lm.py", tmp_path)

    def losses(dropped, steps):
        script = tmp_path / "train.py"
        script.write_text(_version(diff, dropped).replace("ckpt.pt", str(tmp_path / "ckpt.pt")))
        return list(map(float, re.findall(r"loss (.*)", ranks.run_script(script, 2, steps))))

    expected = losses("+", 6)
    (tmp_path / "ckpt.pt").unlink()
    assert len(expected) == 6
    assert losses("+", 2) + losses("-", 4) + losses("-", 6) == pytest.approx(expected, abs=2e-3)
