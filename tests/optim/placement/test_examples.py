import re
import shutil

from tests import ranks
from tests.integrations.transformers import common


def _losses(output):
    return {int(n): float(loss) for n, loss in re.findall(r"Step (\d+): loss ([\d.]+)", output)}


def _example(size, name, *options):
    return ranks.run_script(f"examples/{name}.py", size, *options)


def test_fsdp2_trains_and_resumes_on_fewer_ranks(tmp_path):
    first = _losses(_example(2, "train_fsdp2", "--dir", tmp_path, "--steps=3"))
    second = _losses(_example(1, "train_fsdp2", "--dir", tmp_path, "--steps=5"))
    assert (list(first), list(second)) == ([1, 2, 3], [4, 5])
    assert second[4] < first[3] < first[1]


def test_model_parallel_trains_and_saves(tmp_path):
    losses = _losses(_example(2, "train_model_parallel", "--dir", tmp_path, "--steps=3"))
    assert losses[3] < losses[1]
    assert list(tmp_path.rglob(".metadata"))


def test_deepspeed_trains_and_saves(tmp_path):
    options = "--dir", tmp_path, "--steps=3", "--stage=3"
    losses = _losses(common.call(_example, 2, "train_deepspeed", *options))
    assert losses[3] < losses[1]
    assert (tmp_path / "latest").read_text() == "global_step3"


def test_transformers_trains_and_saves(tmp_path):
    options = "--dir", tmp_path, "--steps=1", "--length=8"
    output = common.call(_example, 2, "finetune_transformers", *options)
    assert "State on this rank: 83 MB, against 655 MB in fp32" in output
    assert 166e6 < (tmp_path / "checkpoint-1/optimizer.pt").stat().st_size < 168e6
    shutil.rmtree(tmp_path)


def test_muon_trains_and_resumes_on_more_ranks(tmp_path):
    first, second = (
        _losses(_example(size, "train_muon", "--checkpoint", tmp_path / "ckpt", f"--steps={steps}"))
        for size, steps in ((2, 3), (3, 5))
    )
    assert (list(first), list(second)) == ([1, 2, 3], [4, 5])
    assert second[5] < first[3] < first[1]
