import sys

import pytest
import torch

from shardq8 import ShardQ8Strategy
from tests import programs, ranks
from tests.integrations.lightning import launched
from tests.integrations.lightning.common import Scheduled, fit
from tests.models import assert_identical

SCRIPT = programs.ROOT / "tests/integrations/lightning/launched.py"


def _train():
    module = Scheduled()
    fit(module, ShardQ8Strategy())
    return module.state_dict()


@pytest.fixture(scope="module")
def expected():
    return ranks.run(_train, 2)[0]


@pytest.mark.parametrize("how", ["subprocess", "two nodes", "spawn", "notebook"])
def test_every_launcher_gives_the_same_bits(how, expected, tmp_path):
    if how == "two nodes":
        master = ("--master-addr=127.0.0.1", f"--master-port={programs.free_port()}")
        agent = (*programs.TORCHRUN, "--nnodes=2", "--nproc-per-node=1", *master)
        with programs.started(*agent, "--node-rank=1", SCRIPT, how, tmp_path) as second:
            programs.run(*agent, "--node-rank=0", SCRIPT, how, tmp_path)
            programs.output_of(second)
    else:
        programs.run(sys.executable, SCRIPT, how, tmp_path)
    for stage in launched.stages(how):  # two ranks add in the same order at either
        assert_identical(torch.load(tmp_path / f"stage{stage}.ckpt")["state_dict"], expected)


def test_torchruns_variables_for_one_node_give_the_same_bits(expected, tmp_path):
    ranks.run_script(SCRIPT, 2, "torchrun", tmp_path)
    for stage in (1, 2):
        assert_identical(torch.load(tmp_path / f"stage{stage}.ckpt")["state_dict"], expected)
