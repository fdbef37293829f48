"""Folders that DeepSpeed wrote. The ranks fork from a process that has imported it."""

import os
import shutil
import warnings

import pytest
import torch
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy

import shardq8
from shardq8.cli import main
from tests.checkpoint.peers import common
from tests.checkpoint.peers.common import BATCHES, SAVED, STAGES, Net, adamw, by_torch
from tests.integrations.transformers.common import call, run
from tests.optim.placement import deepspeed_on_cpu

_SMALL = {"reduce_bucket_size": 100_000, "allgather_bucket_size": 100_000}
ZERO = {
    "no-zero": {"stage": 0},
    "zero-1": {"stage": 1},
    "zero-2": {"stage": 2},
    "zero-3": {"stage": 3},
    "shuffled": {"stage": 2, "round_robin_gradients": True},
    "sub-groups": {"stage": 3, "sub_group_size": 3000},
}
BF16 = {
    "bf16-zero-1": ({"stage": 1}, {"data_types": {"grad_accum_dtype": "fp32"}}),
    "bf16-zero-2": ({"stage": 2}, {}),
    "bf16-zero-3": ({"stage": 3}, {}),
}


class _OnCpus(DeepSpeedStrategy):
    setup_environment = DDPStrategy.setup_environment
    root_device = torch.device("cpu", 0)

    def setup_distributed(self):
        self.set_world_ranks()


def _saved_engine(path, zero, config=(), **options):
    net = Net()
    config = {"zero_optimization": _SMALL | zero, "gradient_clipping": 0, **dict(config)}
    engine = deepspeed_on_cpu.engine_for(net, adamw(net, **options), config)
    for batch in BATCHES[:SAVED]:
        engine.backward(engine(batch))
        engine.step()
    engine.save_checkpoint(path, client_state={"epoch": 7})
    return engine


def _save_all(folder):
    """Returns the master weights of the bf16 jobs, as DeepSpeed itself gives them."""
    from deepspeed import utils

    for name, zero in ZERO.items():
        _saved_engine(folder / name, zero)
    _saved_engine(folder / "elastic", {"stage": 2, "elastic_checkpoint": True})
    _saved_engine(folder / "ours", {"stage": 2}, cls=shardq8.AdamW8bit, codec="fp32")
    for stage in STAGES:
        strategy = _OnCpus(stage=stage, logging_batch_size_per_gpu=1, **_SMALL)
        common.fit(common.Module(), strategy, 1).save_checkpoint(folder / f"trainer-{stage}")
    held = {}
    for name, (zero, config) in BF16.items():
        engine = _saved_engine(folder / name, zero, config | {"bf16": {"enabled": True}})
        held[name] = {
            key: utils.safe_get_full_fp32_param(param).detach()
            for key, param in engine.module.named_parameters()
            if param.requires_grad
        }
    return held


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("zero")
    torch.save(run(_save_all, 2, folder)[0], folder / "held")
    return folder


def _loops_resume(folder, cases):
    for name, stage in cases:
        assert common.assert_resumes(folder / name, stage)["epoch"] == 7


def test_each_of_zeros_stages_resumes_at_each_of_ours_on_other_ranks(saved):
    cases = [(f"zero-{theirs}", ours) for theirs in STAGES for ours in STAGES]
    cases += [("no-zero", 3), ("sub-groups", 3), ("shuffled", 3), ("ours", 3)]
    cases += [(f"zero-2/global_step{SAVED}", 2)]
    run(_loops_resume, 3, saved, cases)


@pytest.mark.nccl
def test_it_resumes_on_gpus(saved):
    run(_loops_resume, 2, saved, [("zero-3", 2), ("zero-2", 3)], transport="nccl")


def _trainers_resume(folder, converted):
    for theirs, ours in ((1, 3), (2, 2), (3, 1), (3, 3)):
        common.assert_trainer_resumes(folder / f"trainer-{theirs}", ours)
    common.assert_trainer_resumes(converted, 3)


def test_the_trainer_resumes_directly_and_after_convert(saved, tmp_path):
    arguments = ["convert", str(saved / "trainer-3"), str(tmp_path / "ours"), "--to", "single"]
    assert call(main, arguments) == 0
    run(_trainers_resume, 3, saved, tmp_path / "ours")


def _loaded(path):
    optimizer = shardq8.convert(adamw(net := Net(seed=1)), codec="fp32")
    shardq8.load(path, net, optimizer)
    return net.state_dict(), common.moments(net, optimizer)


@pytest.mark.parametrize("name", BF16)
def test_a_bf16_job_gives_its_fp32_masters_and_moments(saved, name):
    weights, moments = call(_loaded, saved / name)
    for key, master in torch.load(saved / "held")[name].items():
        assert torch.equal(weights[key], master)
        for moment, expected in by_torch(SAVED)[1][key].items():
            assert (moments[key][moment] - expected).norm() < 0.1 * expected.norm()


def _weights_alone(path):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        shardq8.load(path, net := Net(seed=1))
    return net.state_dict(), [str(each.message) for each in caught]


def test_state_that_cannot_be_divided_leaves_the_weights_readable(saved):
    weights, messages = call(_weights_alone, saved / "elastic")
    common.assert_close(weights, by_torch(SAVED)[0])
    assert any("only the weights" in each and "elastic_checkpoint" in each for each in messages)
    with pytest.raises(shardq8.CheckpointError, match="optimizer"):
        call(_loaded, saved / "elastic")


_OPTIMIZER, _MODEL = (f"zero_pp_rank_1_mp_rank_00_{kind}_states.pt" for kind in ("optim", "model"))


def _flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def _from_another_step(path):
    content = torch.load(path, weights_only=False)
    content["optimizer_state_dict"]["optimizer_state_dict"]["state"][0]["step"] += 1
    torch.save(content, path)


def _of_a_second_tensor_rank(path):
    shutil.copy(path, path.with_name(path.name.replace("mp_rank_00", "mp_rank_01")))


def _without_optimizer_files(path):
    for each in path.parent.glob("*_optim_states.pt"):
        each.unlink()


def _with_an_unknown_tag(path):
    (path.parent.parent / "latest").write_text("../zero-2")


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        (_OPTIMIZER, os.unlink, "2 ranks saved it, and it has 1 files"),
        (_MODEL, os.unlink, "2 ranks saved it, and it has 1 files"),
        (_OPTIMIZER, _flip_a_bit, f"in {_OPTIMIZER}, the checksum"),
        (_OPTIMIZER, _from_another_step, "different steps"),
        (_OPTIMIZER, _without_optimizer_files, "ZeRO-3 keeps the weights in"),
        (_MODEL, _of_a_second_tensor_rank, "tensor, pipeline or expert parallelism"),
        (_MODEL, _with_an_unknown_tag, "'latest' names"),
    ],
)
def test_damage_is_named(saved, name, damage, message, tmp_path):
    copy = shutil.copytree(saved / "zero-3", tmp_path / "copy")
    call(damage, copy / f"global_step{SAVED}" / name)
    with pytest.raises(shardq8.CheckpointError, match=message):
        call(_loaded, copy)


def _load_weights(path, weights_only):
    shardq8.load(path, Net(), weights_only=weights_only)


def test_a_files_code_runs_only_if_that_is_allowed(saved, tmp_path):
    copy = shutil.copytree(saved / "zero-2", tmp_path / "copy")
    (file,) = copy.glob("*/*_model_states.pt")
    torch.save(torch.load(file) | {"more": common.Payload(tmp_path / "ran")}, file)
    with pytest.raises(shardq8.CheckpointError, match="makedirs.*weights_only=False"):
        call(_load_weights, copy, True)
    assert not (tmp_path / "ran").exists()
    call(_load_weights, copy, False)
    assert (tmp_path / "ran").exists()
