"""A sharded Trainer's checkpoints: other numbers of ranks, killed saves, and `shardq8 inspect`."""

import json
import os
import shutil
import signal

import pytest
import torch
import torch.distributed as dist

import shardq8
from shardq8.cli import main
from shardq8.errors import LoneCallError
from tests.integrations.transformers import common as hf
from tests.integrations.transformers.common import shard, tiny_model, trained, trainer_for

EVERY_2 = {"save_strategy": "steps", "save_steps": 2}


def _trainer(folder, **arguments):
    """Any number of ranks sees the same six samples in a step."""
    ranks = dist.get_world_size() if dist.is_initialized() else 1
    return trainer_for(folder, per_device_train_batch_size=6 // ranks, **arguments)


def _first_runs(folder):
    found = {"plain": trained(_trainer(folder / "plain", **EVERY_2))}
    found["lattice"] = trained(shard(_trainer(folder / "lattice", **EVERY_2), stage=2))
    trained(shard(_trainer(folder / "fp32", **EVERY_2), codec="fp32"))
    trained(shard(_trainer(folder / "weights", save_only_model=True, max_steps=2, **EVERY_2)))
    return found


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trainer")
    return folder, hf.run(_first_runs, 2, folder)[0]


def _resumes(folder, expected, stage):
    def resumed(name, **options):
        trainer = shard(_trainer(folder / "unused"), stage, **options)
        return trained(trainer, folder / name / "checkpoint-2")

    hf.assert_close(resumed("fp32", codec="fp32"), expected["plain"])
    hf.assert_close(resumed("plain", codec="fp32"), expected["plain"])
    start = hf.weights_of(tiny_model())
    assert hf.distance(resumed("lattice"), expected["lattice"], start) < 0.002
    assert hf.distance(resumed("weights"), expected["lattice"], start) > 0.1


@pytest.mark.parametrize(("size", "stage"), [(1, 1), (3, 2)])
def test_it_resumes_on_another_number_of_ranks(saved, size, stage):
    hf.run(_resumes, size, *saved, stage)


def _resumes_without_us(folder, expected):
    weights = trained(_trainer(folder / "unused"), str(folder))
    assert hf.distance(weights, expected, hf.weights_of(tiny_model())) < 0.01


def test_the_plain_trainer_resumes_from_converted_state(saved, tmp_path, capsys):
    folder = shutil.copytree(saved[0] / "lattice/checkpoint-2", tmp_path / "checkpoint-2")
    state = str(folder / "optimizer.pt")
    assert main(["convert", str(folder), str(tmp_path / "out"), "--to=torch"]) == 1
    assert f"pass {state}" in capsys.readouterr().err
    assert main(["convert", state, state, "--to=torch", "--force"]) == 0
    hf.run(_resumes_without_us, 1, folder, saved[1]["lattice"])


def _resumes_exactly(folder):
    """With dropout, so each rank's random state counts."""
    by_class = {"optimizer_cls_and_kwargs": (shardq8.AdamW8bit, {"lr": hf.LR})}
    for name, trainer in {
        "full": lambda *at, **more: shard(trainer_for(*at, tiny_model(0.1), **more)),
        "lora": lambda *at, **more: shard(trainer_for(*at, hf.with_lora(tiny_model()), **more), 2),
        "unsharded": lambda *at, **more: trainer_for(*at, given=by_class, **more),
    }.items():
        whole = trained(trainer(folder / name, **EVERY_2))
        dist.barrier()
        hf.assert_equal(trained(trainer(folder), folder / name / "checkpoint-2"), whole)


def test_it_resumes_bit_for_bit(tmp_path):
    hf.run(_resumes_exactly, 2, tmp_path)


def _makes_mistakes(folder, checkpoint):
    from transformers import Trainer, TrainerCallback

    trainer = shard(_trainer(folder), 2)
    with pytest.raises(shardq8.CheckpointError, match="optimizer.pt"):
        trainer.train(checkpoint)
    hf.assert_equal(hf.weights_of(trainer.model), hf.weights_of(tiny_model()))

    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(Trainer, "_save_rng_state")
        with pytest.raises(RuntimeError, match="'_save_rng_state', which transformers"):
            shard(_trainer(folder))

    class SavesAlone(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_save = state.is_world_process_zero

    trainer = shard(_trainer(folder, given={"callbacks": [SavesAlone()]}), 2)
    if dist.get_rank() == 0:
        with pytest.raises(LoneCallError, match="must be called on every rank.*should_save"):
            trainer.train()
    else:
        with pytest.raises(RuntimeError, match="by peer"):  # once rank 0 has exited
            trainer.train()


def test_a_refused_resume_and_a_save_on_one_rank_do_no_harm(saved, tmp_path):
    checkpoint = shutil.copytree(saved[0] / "lattice/checkpoint-2", tmp_path / "checkpoint-2")
    os.truncate(checkpoint / "optimizer.pt", 1000)
    hf.run(_makes_mistakes, 2, tmp_path / "run", checkpoint)
    assert not list(tmp_path.glob("run/checkpoint-*"))


def _killed_in_save(folder, step, method):
    from transformers import Trainer

    def die(self, *args, **options):
        if self.state.global_step == step:
            os.kill(os.getpid(), signal.SIGKILL)
        return getattr(super(cls, self), method)(*args, **options)

    cls = type("Dying", (Trainer,), {method: die})
    shard(trainer_for(folder, cls=cls, max_steps=step, save_total_limit=2, **EVERY_2)).train()


def _goes_on(folder, steps, **arguments):
    saving = {"save_strategy": "steps", "save_steps": 1, "save_total_limit": 2} | arguments
    trainer = shard(trainer_for(folder, max_steps=steps, **saving))
    trainer.train(resume_from_checkpoint=True)
    assert trainer.args.save_total_limit == 2
    return sorted(path.name for path in folder.iterdir())


def _refuses_to_resume(folder):
    with pytest.raises(shardq8.CheckpointError, match="checkpoint-4: it has no whole trainer_st"):
        shard(trainer_for(folder)).train(folder / "checkpoint-4")
    with pytest.raises(ValueError, match="no finished checkpoint"):
        shard(trainer_for(folder / "new")).train(True)
    shutil.rmtree(folder / "new")
    return _goes_on(folder, 3)


def test_a_killed_save_is_passed_over_and_rotates_nothing_away(tmp_path, capsys):
    assert hf.run(_killed_in_save, 1, tmp_path, 4, "_save_rng_state", may_die=True) == [None]
    assert (tmp_path / "checkpoint-4/optimizer.pt").exists()
    assert main(["inspect", str(tmp_path / "checkpoint-4")]) == 1
    assert "did not finish" in capsys.readouterr().err
    assert hf.run(_refuses_to_resume, 1, tmp_path) == [["checkpoint-2", "checkpoint-3"]]


def test_a_killed_save_does_not_displace_a_checkpoint_of_the_same_name(saved, tmp_path):
    earlier = shutil.copytree(saved[0] / "lattice/checkpoint-2", tmp_path / "checkpoint-2")
    files = {path.name: path.read_bytes() for path in earlier.iterdir()}
    killed = hf.run(_killed_in_save, 1, tmp_path, 2, "_save_optimizer_and_scheduler", may_die=True)
    assert killed == [None]
    assert hf.run(_goes_on, 1, tmp_path, 3) == [["checkpoint-2", "checkpoint-3"]]
    assert {path.name: path.read_bytes() for path in earlier.iterdir()} == files


def _keeps_the_best(folder):
    """The highest loss counts as the best, so that it is not the newest."""
    best = {"eval_strategy": "steps", "load_best_model_at_end": True, "greater_is_better": True}
    saving = {"save_strategy": "steps", "save_steps": 1, "save_total_limit": 2}
    data = {"train_dataset": hf.samples(4)}
    found = []
    for name, adapt in (("plain", lambda it: it), ("ours", lambda it: shard(it, 2, codec="fp32"))):
        trainer = adapt(trainer_for(folder / name, given=data, **best, **saving))
        trained(trainer)
        weights = trained(trainer)  # over the first run's folders
        dist.barrier()
        found.append((weights, sorted(path.name for path in (folder / name).iterdir())))
    hf.assert_close(found[1][0], found[0][0], 1e-4)
    assert found[1][1] == found[0][1]
    args = torch.load(folder / "ours/checkpoint-4/training_args.bin", weights_only=False)
    assert args.save_total_limit == 2


def test_it_rotates_and_loads_the_best_as_the_plain_trainer_does(tmp_path):
    hf.run(_keeps_the_best, 2, tmp_path)


def test_inspect_reads_a_trainers_folder(saved, capsys):
    def report(name):
        assert main(["inspect", "--json", str(saved[0] / name / "checkpoint-2")]) == 0
        return json.loads(capsys.readouterr().out)

    ours, folder = report("lattice"), saved[0] / "lattice/checkpoint-2"
    assert (ours["layout"], ours["step"], ours["checksums"]) == ("trainer", 2, "verified")
    assert ours["bytes"] == sum(path.stat().st_size for path in folder.iterdir())
    assert ours["weight_bytes"] == (folder / "model.safetensors").stat().st_size
    codecs = ours["optimizers"][0]["codecs"]
    sizes = [weights.numel() for weights in saved[1]["lattice"].values()]
    assert codecs["lattice"]["parameters"] == sum(size for size in sizes if size >= 4096)
    assert report("plain")["optimizers"][0]["codecs"]["foreign"]["parameters"] == sum(sizes)
    assert main(["inspect", str(folder)]) == 0
    assert "optimizer.pt: adam" in capsys.readouterr().out


def test_inspect_says_what_is_wrong_with_a_folder(saved, tmp_path, capsys):
    damaged = shutil.copytree(saved[0] / "lattice/checkpoint-2", tmp_path / "checkpoint-2")
    content = bytearray((damaged / "optimizer.pt").read_bytes())
    content[len(content) // 2] ^= 1
    (damaged / "optimizer.pt").write_bytes(content)
    for path, message in {
        damaged: "optimizer.pt",
        saved[0] / "lattice": "such as " + str(saved[0] / "lattice/checkpoint-4"),
        saved[0] / "weights/checkpoint-2": "save_only_model",
    }.items():
        assert main(["inspect", str(path)]) == 1
        assert message in capsys.readouterr().err
