"""Under `offload="all"`, `overlap_step` changes when the host steps, and no bit of any result."""

import argparse
import contextlib
import copy
import functools
import io
import random
import time
from unittest import mock

import pytest
import torch
from lightning.pytorch.callbacks import EMAWeightAveraging, ModelCheckpoint
from torch import nn

import shardq8
from benchmarks import offload
from shardq8.kernels import cpu
from shardq8.optim import background
from tests import ranks
from tests.integrations.lightning import common as lightning
from tests.parallel.fsdp import harness
from tests.parallel.fsdp.harness import WIDTH, batch, snapshot
from tests.parallel.fsdp.late_steps import steps_only_when_awaited

pytestmark = [pytest.mark.nccl, pytest.mark.keeps_ranks]
ALL = {"stage": 3, "offload": "all"}


class Net(harness.Net):
    """It ties its ends, has a scalar, runs its layers out of order and never runs the first."""

    def __init__(self):
        super().__init__(depth=4)
        self.last.weight, self.gain = self.first.weight, nn.Parameter(torch.ones(()))
        self.route = [3, 1, 2]

    def forward(self, x):
        x = self.first(x)
        for index in self.route:
            x = self.layers[index](x)
        return (self.gain * self.last(x)).float().square().mean()


def _adamw(net):
    return [torch.optim.AdamW(net.parameters(), lr=torch.tensor(0.05), foreach=False)]


def _adamw_and_muon(net):
    matrices = [param for param in net.parameters() if param.dim() == 2]
    others = [param for param in net.parameters() if param.dim() != 2]
    return [torch.optim.AdamW(others, lr=0.05), torch.optim.Muon(matrices, lr=0.05)]


def _two_on_the_same_weights(net):
    return [*_adamw(net), shardq8.LAMB8bit(net.layers.parameters(), lr=0.05)]


def _one_unconverted(net):
    return [*_adamw(net), torch.optim.Adadelta(net.layers.parameters())]


class Training:
    """Each method in BETWEEN_STEPS does something that users do, and returns what they see."""

    def __init__(self, folder=None, optimizers=_adamw, dtype=torch.float32, **options):
        torch.manual_seed(0)
        self.net, self.folder, self.dtype, self.steps = Net().to(dtype), folder, dtype, 0
        options = ALL | {"min_8bit_size": 0} | options
        self.model, self.optimizers = shardq8.shard(self.net, optimizers(self.net), **options)
        self.optimizer, self.weight = self.optimizers[0], self.net.layers[2].linear.bias
        self.kept = {}

    def backward(self, scale=lambda loss: loss):
        self.steps += 1
        scale(self.model(batch(self.steps).to(self.dtype))).backward()

    def step(self):
        self.backward()
        for optimizer in self.optimizers:
            optimizer.step()

    def since_last_time(self, name, take):
        """Returns the values that a tensor from an earlier step has now, and keeps a new one."""
        seen = snapshot(self.kept.pop(name, None))
        self.kept[name] = take()
        return seen

    def drops_gradients(self):
        self.net.zero_grad()

    def zeroes_gradients(self):
        self.optimizer.zero_grad(set_to_none=False)
        return self.weight.grad

    def zeroes_gradients_in_lists(self):
        torch._foreach_zero_([p.grad for p in self.net.parameters() if p.grad is not None])

    def changes_a_gradient(self):
        self.weight.grad.mul_(3)

    def schedules(self):
        self.optimizer.param_groups[0]["lr"] *= 0.5
        self.optimizer.param_groups[0]["betas"] = 0.8, 0.9

    def averages(self):
        average = copy.deepcopy(self.net)
        self.step()
        with torch.no_grad():
            torch._foreach_lerp_(list(average.parameters()), list(self.net.parameters()), 0.5)
        return average

    def clamps(self):
        self.weight.data.clamp_(-0.1, 0.1)

    def zeroes_a_weight(self):
        nn.init.zeros_(self.weight)

    def reads_an_earlier_state_dict(self):
        return self.since_last_time("weights", self.net.state_dict)

    def reads_earlier_rows(self):
        with torch.no_grad():
            return self.since_last_time("rows", self.weight.to_local)

    def reads_an_earlier_dtensor(self):
        with torch.no_grad():
            earlier = self.kept.pop("dtensor", None)
            seen = None if earlier is None else earlier.to_local().clone()
            self.kept["dtensor"] = self.weight.redistribute(placements=self.weight.placements)
        return seen

    def writes_through_an_earlier_view(self):
        if (view := self.kept.get("view")) is not None:
            view.mul_(0.5)
        return self.since_last_time("view", lambda: self.weight.data[2:5])

    def reads_earlier_state(self):
        return self.since_last_time("state", lambda: dict(self.optimizer.state[self.weight]))

    def changes_state(self):
        state = self.optimizer.state[self.weight]
        state["step"] += 1
        for name in [str(key) for key in state if key.endswith("scales")]:
            state[name] = state[name] * 2

    def changes_moments(self):
        with shardq8.moments(self.optimizer, self.weight) as state:
            state["exp_avg"] *= 0.5
        return state

    def validates(self):
        with torch.inference_mode():
            return self.net.layers[2].linear(batch(0).to(self.dtype))

    def gathers(self):
        with shardq8.gathered(self.net):
            self.net.layers[1].linear.weight.data.mul_(0.5)

    def takes_another_route(self):
        self.net.route = [0, *self.net.route[:0:-1]]

    def saves_and_goes_back(self):
        shardq8.save(self.folder / "checkpoint", self.model, self.optimizer, "sharded")
        self.step()
        shardq8.load(self.folder / "checkpoint", self.model, self.optimizer)

    def exports(self):
        shardq8.save(self.folder / "weights", self.model, layout="safetensors")
        shardq8.load(self.folder / "weights", plain := Net().to(self.dtype))
        return plain

    def clips_and_scales(self):
        scaler = torch.GradScaler()
        self.net.zero_grad()
        self.backward(scaler.scale)
        scaler.unscale_(self.optimizer)
        norms = (
            nn.utils.clip_grad_norm_(self.net.parameters(), 0.5),
            self.optimizer.clip_grad_norm_(0.1),
        )
        scaler.step(self.optimizer)
        return norms

    def pickles(self):
        torch.save((self.net.state_dict(), self.optimizer.state_dict()), file := io.BytesIO())
        weights, state = torch.load(io.BytesIO(file.getvalue()))
        return weights, state["state"][2]["step"]

    def reads_an_earlier_optimizer_state_dict(self):
        seen = self.since_last_time("entries", lambda: self.optimizer.state_dict()["state"]) or {}
        return [v for entry in seen.values() for v in entry.values() if torch.is_tensor(v)]


_METHODS = list(vars(Training))
BETWEEN_STEPS = _METHODS[_METHODS.index("drops_gradients") : _METHODS.index("pickles")]
ON_ONE_RANK = ["pickles", "reads_an_earlier_optimizer_state_dict"]


def _seen(habits, **options):
    """Returns what each habit saw, and the weights in the end."""
    training, seen = Training(**options), {}
    training.step()
    for habit in habits:
        for number in range(2 if "earlier" in habit else 1):
            saw = snapshot(getattr(training, habit)())
            training.step()
            seen[habit, number] = [] if saw is None else saw
        training.kept.clear()  # or it might keep later steps from overlapping
        if "earlier" in habit:
            training.step()
    return seen | {"weights": snapshot(training.net)}


def _compare(habits, worker=steps_only_when_awaited, **options):
    expected = _seen(habits, **options)
    with worker() as late:
        found = _seen(habits, overlap_step=True, **options)
    assert late is None or late.submitted > len(habits)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def _each_habit(folder):
    harness.quieten()
    _compare(BETWEEN_STEPS + ON_ONE_RANK, folder=folder)


def test_whatever_comes_between_steps_sees_the_same_bits(run_ranks, tmp_path):
    run_ranks(_each_habit, 1, tmp_path, transport="nccl")


SETTINGS = {
    1: {
        "LAMB on the same weights": {"optimizers": _two_on_the_same_weights},
        "an unconverted optimizer": {"optimizers": _one_unconverted},
        "master weights": {"dtype": torch.bfloat16, "master_weights": True},
        "the reference": {"backend": "reference", "skip_nonfinite": True},
        "a real thread": {"worker": contextlib.nullcontext, "activation_checkpointing": True},
    },
    4: {"Muon in groups": {"optimizers": _adamw_and_muon, "shard_size": 2}},
}
"""For each number of ranks, options by name."""


def _random_habits(folder, settings):
    harness.quieten()
    cases = {}
    for name, options in settings.items():
        habits = ["schedules", *random.Random(name).sample(BETWEEN_STEPS, 1)]
        cases[f"{name}: {habits}"] = functools.partial(_compare, habits, folder=folder, **options)
    return harness.failures(cases.items())


@pytest.mark.parametrize("size", SETTINGS)
def test_random_habits_see_the_same_bits_under_other_options(run_ranks, tmp_path, size):
    found = run_ranks(_random_habits, size, tmp_path, SETTINGS[size], transport="nccl")
    harness.require_none(found)


def _updates_left_at_each_layer(training, worker, set_to_none=True):
    training.step()
    training.optimizer.zero_grad(set_to_none)
    left = [len(worker.queue)]
    hooks = [
        layer.register_forward_pre_hook(lambda *_: left.append(len(worker.queue)))
        for layer in training.net.layers
    ]
    training.backward()
    for hook in hooks:
        hook.remove()
    training.optimizer.zero_grad()
    return left


def _waits_layer_by_layer(folder):
    harness.quieten()
    with steps_only_when_awaited() as worker:
        training = Training(folder, overlap_step=True)
        left = functools.partial(_updates_left_at_each_layer, training, worker)
        assert left() == [4, 2, 1, 0], "the root, and then the layers as they are called"
        for habit in ("changes_state", "changes_moments", "gathers", "saves_and_goes_back"):
            training.step()
            getattr(training, habit)()
            training.optimizer.zero_grad()
            assert left() == [4, 2, 1, 0], f"no step overlaps after one that {habit}"
        training.net.route = [2, 3, 1]
        left()
        assert left() == [4, 2, 1, 0], "the order follows the model's"
        kept = training.weight.to_local()
        assert left()[0] == 3, "the layer whose memory the user holds is stepped at once"
        del kept
        queued, *during_forward = left(set_to_none=False)
        assert [queued - each for each in during_forward] == [2, 3, 4]
        assert training.weight.grad is None


def test_each_layer_waits_only_for_its_own_update(run_ranks, tmp_path):
    run_ranks(_waits_layer_by_layer, 1, tmp_path, transport="nccl")


def _from_the_meta_device(folder):
    harness.quieten()
    shardq8.save(folder / "weights", harness.Net(), layout="safetensors")
    with torch.device("meta"):
        net = harness.Net()
    shardq8.load(folder / "weights", net)
    with steps_only_when_awaited() as worker:
        job = shardq8.shard(net, torch.optim.AdamW(net.parameters()), **ALL, overlap_step=True)
        harness.train(*job, steps=2)
        assert len(worker.queue) == 3


def test_every_unit_of_a_pretrained_model_overlaps(run_ranks, tmp_path):
    run_ranks(_from_the_meta_device, 4, tmp_path, transport="nccl")


def _compiled():
    harness.quieten()
    found = []
    for overlap_step in (False, True):
        with steps_only_when_awaited():
            training = Training(overlap_step=overlap_step)
            training.model = torch.compile(training.model, backend="eager")
            training.step()
            training.step()
            found.append(snapshot(training.net))
    torch.testing.assert_close(*found, rtol=0, atol=0)


def test_a_compiled_model_sees_the_same_bits(run_ranks):
    run_ranks(_compiled, 1, transport="nccl")


def _fitted(folder, overlap_step):
    callbacks = [EMAWeightAveraging(decay=0.5), ModelCheckpoint(folder, every_n_train_steps=3)]
    strategy = shardq8.ShardQ8Strategy(**ALL, overlap_step=overlap_step)
    options = {"callbacks": callbacks, "gradient_clip_val": 0.1, "max_epochs": 1}
    lightning.fit(module := lightning.Scheduled(), strategy, 1, **options)
    saved = torch.load(callbacks[1].best_model_path)
    return snapshot((module, saved["current_model_state"]))


def _under_lightning(folder):
    harness.quieten()
    expected = _fitted(folder / "plain", False)
    with steps_only_when_awaited() as worker:
        found = _fitted(folder / "overlapped", True)
        assert worker.submitted
        assert not worker.queue
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_lightning_sees_the_same_bits(run_ranks, tmp_path):
    run_ranks(_under_lightning, 1, tmp_path, transport="nccl")


def _ctrl_c_while_waiting():
    harness.quieten()
    with steps_only_when_awaited() as worker:
        (training := Training(overlap_step=True)).step()
        worker.next_wait_raises = KeyboardInterrupt()
        with pytest.raises(KeyboardInterrupt):
            training.model(batch(0))
        training.drops_gradients()
        training.step()
        found = snapshot(training.net)
    torch.testing.assert_close(found, _seen(["drops_gradients"])["weights"], rtol=0, atol=0)


def test_ctrl_c_during_a_wait_loses_nothing(run_ranks):
    run_ranks(_ctrl_c_while_waiting, 1, transport="nccl")


def _fails_on_the_worker(folder):
    harness.quieten()
    training = Training(overlap_step=True)
    training.step()
    shardq8.save(folder / "good", training.model, training.optimizer)
    expected, fails = snapshot(training.net), functools.partial(pytest.raises, RuntimeError)
    for first_use in (training.backward, lambda: shardq8.save(folder / "bad", training.model)):
        with mock.patch.object(cpu, "_torch_thread_pool", side_effect=OSError("no threads")):
            training.step()
            with fails(match="failed half way") as caught:
                first_use()
        assert isinstance(caught.value.__cause__, OSError)
        with fails(match="failed half way"):
            training.optimizer.step()
        with fails(match="failed half way"):
            shardq8.save(folder / "bad", training.model)
        shardq8.load(folder / "good", training.model, training.optimizer)
        torch.testing.assert_close(snapshot(training.net), expected, rtol=0, atol=0)
    training.step()
    with mock.patch.object(torch.cuda, "is_current_stream_capturing", return_value=True):
        with fails(match="A CUDA graph cannot capture"):
            training.model(batch(0))
        training.optimizer.param_groups[0]["capturable"] = True
        with fails(match="A CUDA graph cannot capture"):
            training.optimizer.step()


def test_a_failed_step_and_a_cuda_graph_raise(run_ranks, tmp_path):
    run_ranks(_fails_on_the_worker, 1, tmp_path, transport="nccl")


def _exits_during_an_update(path):
    background.submit(functools.partial(time.sleep, 0.2), [])
    background.submit(path.touch, [])


def test_a_process_ends_its_step_before_it_exits(tmp_path):
    ranks.run(_exits_during_an_update, 1, tmp_path / "stepped")
    assert (tmp_path / "stepped").exists()


def _without_offload():
    harness.quieten()
    with steps_only_when_awaited() as worker:
        harness.train(*harness.Job(3, overlap_step=True).wrap(harness.Net()), steps=1)
        assert not worker.queue


def test_without_offload_the_option_is_accepted_and_does_nothing(run_ranks):
    run_ranks(_without_offload, 2)


def test_the_benchmark_runs(capsys):
    offload.print_overlaps(argparse.Namespace(width=WIDTH, rounds=1))
    _, _, *rows = capsys.readouterr().out.splitlines()
    assert [row[-1] for row in rows] == ["%"] * 3
