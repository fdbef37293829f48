"""Whatever reads or writes a weight after an overlapped step sees what it would without one."""

import copy
import io
import os
import pickle
import random
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import shardq8
from shardq8.errors import LoneCallError
from tests import pretend_gpu, ranks
from tests.models import assert_identical
from tests.parallel.overlap import jobs
from tests.pretend_gpu import races

pytestmark = pytest.mark.keeps_ranks
HABITS = {}


def habit(function):
    HABITS[function.__name__] = function
    return function


def _unseen(tensor):
    """Reads a tensor as a C++ extension does, which asks no subclass."""
    with torch._C.DisableTorchFunctionSubclass():
        return tensor.detach().clone()


@habit
def nothing(job):
    pass


@habit
def average(job):
    if "average" not in vars(job):
        job.average = AveragedModel(job.module, multi_avg_fn=get_ema_multi_avg_fn(0.5))
    job.average.update_parameters(job.module)
    assert {type(param) for param in job.average.parameters()} == {nn.Parameter}
    return copy.deepcopy(job.average.state_dict())


@habit
def earlier_list(job):
    with torch.no_grad():
        return torch._foreach_mul(job.params, 2.0)


@habit
def earlier_state_dict(job):
    return copy.deepcopy(vars(job).setdefault("weights", job.module.state_dict()))


@habit
def earlier_storage(job):
    if "storage" not in vars(job):
        job.storage = job.params[-2].untyped_storage()
    return torch.empty(0, device=ranks.device()).set_(job.storage).clone()


@habit
def plain_class(job):
    return job.params[-2].as_subclass(torch.Tensor).detach().clone()


@habit
def rank_zero_reads(job):
    """The collective after it must still meet the other ranks' own."""
    norms = [param.norm().item() for param in job.params if dist.get_rank() == 0]
    dist.all_reduce(total := torch.ones(3, device=ranks.device()))
    return norms, total


@habit
def writes(job):
    with torch.no_grad():
        job.params[0].clamp_(-1, 1)
        job.params[1].data = job.params[1].data * 0.5
        job.params[-2].data.mul_(0.9)
        nn.init.constant_(job.module.blocks[1].up.weight, 0.01)


@habit
def extension(job):
    return _unseen(job.module.blocks[1].down.weight)


def _halve(params: list[torch.Tensor]) -> list[torch.Tensor]:
    return [param.mul_(0.5).clone() for param in params]


@habit
def scripted_function(job):
    with torch.no_grad():
        return getattr(torch.jit, "script", lambda plain: plain)(_halve)(job.params)


@habit
def validation(job):
    job.model.eval()
    with torch.inference_mode():
        loss = job.model(jobs.tokens(9))
    job.model.train()
    return loss


@habit
def validation_of_the_module(job):
    job.module.eval()
    with torch.no_grad():
        loss = job.module(jobs.tokens(9))
    job.module.train()
    return loss


@habit
def pickles(job):
    torch.save(job.module, stored := io.BytesIO())
    assert b"shardq8" not in stored.getvalue()
    return torch.load(io.BytesIO(stored.getvalue()), weights_only=False).state_dict()


@habit
def printing(job):
    return repr(job.params[-2]), pickle.loads(pickle.dumps(job.params[0]))


@habit
def another_subclass(job):
    class Image(torch.Tensor):
        pass

    inputs = torch.ones(64, device=ranks.device()).as_subclass(Image)
    return nn.functional.linear(inputs, job.params[0]).detach().as_subclass(torch.Tensor)


@habit
def saving_and_loading(job):
    path = os.path.join(job.folder, "ckpt")
    if job.step == 1:
        shardq8.save(path, job.model, job.optimizer)
    else:
        shardq8.load(path, job.model, job.optimizer)


@habit
def gathering(job):
    with shardq8.gathered(job.module), torch.no_grad():
        job.module.seldom.weight.add_(dist.get_rank() + 0.1)


@habit
def second_step(job):
    job.model(jobs.tokens(7)).backward()
    job.optimizer.step()
    job.optimizer.step()
    job.optimizer.zero_grad()


@habit
def buffers_change(job):
    job.module.scale.mul_(1.5 + dist.get_rank())


@habit
def buffers_change_unmarked(job):
    job.module.scale.data.fill_(job.step + 0.5)


@habit
def side_stream(job):
    if ranks.device().type == "cpu":
        return None
    side = torch.cuda.Stream(ranks.device())
    side.wait_stream(home := torch.cuda.current_stream(ranks.device()))
    first = job.params[0].detach().clone()
    with side:
        copies = [param.detach().clone() for param in job.params]
    home.wait_stream(side)
    for each in copies:
        each.record_stream(home)
    return first, copies


def _with_habits(names, stage, folder):
    jobs.compare(
        lambda job: [HABITS[name](job) for name in names],
        lambda job: setattr(job, "folder", folder),
        stage=stage,
        steps=2,
    )


@pytest.mark.parametrize("name", HABITS)
def test_a_habit_gives_the_bits_that_it_gives_without_overlap(on_devices, name, tmp_path):
    on_devices(_with_habits, 2, [name], 2, tmp_path)


@pytest.mark.parametrize("seed", range(3))
def test_so_do_random_habits_together_at_stage_1(on_ranks, seed, tmp_path):
    names = random.Random(seed).sample(list(HABITS), 4)
    on_ranks(_with_habits, 2, names, 1, tmp_path)


def _has_not_arrived(job, memory):
    with races.expected() as found:
        early = memory.clone()
    return bool(found) if pretend_gpu.is_plugged_in() else not torch.equal(early, job.params[-2])


def _behind_our_back(param):
    """Returns a tensor in the weight's memory that no guard can know of."""
    place = param.data_ptr(), param.device, param.nbytes
    storage = torch._C._construct_storage_from_data_pointer(*place)
    return param.detach().new_empty(0).set_(storage).view(param.shape)


def _reads_too_early(stage):
    job = jobs.start(True, stage)
    memory = _behind_our_back(job.params[-2])
    jobs.take_step(job)
    return _has_not_arrived(job, memory)


@pytest.mark.skipif(torch.cuda.is_available(), reason="a real GPU may win the race")
@pytest.mark.parametrize("stage", [1, 2])
def test_past_the_guards_the_weights_have_not_arrived(on_devices, stage):
    assert any(on_devices(_reads_too_early, 2, stage))


def _layer_by_layer():
    job, first_uses = jobs.start(True), []
    memory = _behind_our_back(job.params[-2])
    for _ in range(2):
        jobs.take_step(job)

    def look_ahead(*_):
        first_uses.append(_has_not_arrived(job, memory))

    job.module.blocks[0].register_forward_hook(look_ahead)
    job.module.head.register_forward_hook(look_ahead)
    with pretend_gpu.watch() as activity:
        jobs.take_step(job)
    assert first_uses == [True, False], "the last layer travels while the first ones run"
    return [cause for cause, line in activity.waits if "overlap" in str(line)]


@pytest.mark.nccl
@pytest.mark.skipif(torch.cuda.is_available(), reason="only a pretend GPU shows what has waited")
def test_each_layer_waits_only_for_its_own_weights_and_the_host_for_none(run_ranks):
    assert run_ranks(_layer_by_layer, 2, transport="nccl") == [[], []]


UNSEEN_USES = [
    _unseen,
    lambda param: torch.as_tensor(param, dtype=torch.float64),
    lambda param: torch.asarray(param, copy=True, requires_grad=False),
    torch.vmap(torch.neg),
]


def _unseen_uses():
    job = jobs.start(True)
    for use in UNSEEN_USES:
        jobs.take_step(job)
        with pytest.raises(RuntimeError, match="overlap_step=True .* Pass `p.detach"):
            use(job.params[-2])
        ranks.assert_same_on_all_ranks([use(job.params[-2].detach())])


@pytest.mark.nccl
def test_on_a_gpu_a_use_that_cannot_wait_is_refused(run_ranks):
    run_ranks(_unseen_uses, 2, transport="nccl")


def _stream_that_forked_before_forward():
    def read_late(job):
        side = torch.cuda.Stream(ranks.device())
        side.wait_stream(home := torch.cuda.current_stream(ranks.device()))
        job.model(jobs.tokens(5)).backward()
        with side:
            copied = job.params[-2].detach().clone()
        home.wait_stream(side)
        copied.record_stream(home)
        return copied

    jobs.compare(read_late)


@pytest.mark.nccl
def test_a_stream_that_waited_for_the_step_sees_its_weights_after_the_next_pass(run_ranks):
    run_ranks(_stream_that_forked_before_forward, 2, transport="nccl")


class TwoStreams(jobs.Net):
    def forward(self, tokens, uses_all=True):
        hidden, side = self.embedding(tokens), torch.cuda.Stream(tokens.device)
        side.wait_stream(home := torch.cuda.current_stream(tokens.device))
        loss = self.seldom(hidden).sum()
        with side, torch.no_grad():
            target = self.seldom(hidden).sum()
        home.wait_stream(side)
        target.record_stream(home)
        return loss * target


def _on_two_streams():
    jobs.compare(build=TwoStreams)


@pytest.mark.nccl
def test_a_weight_that_two_streams_use_is_awaited_on_both(run_ranks):
    run_ranks(_on_two_streams, 2, transport="nccl")


def _graphs():
    # A graph reads the weights' memory, and calls nothing of Python's.
    torch.cuda.CUDAGraph.replay = lambda job: [_unseen(param) for param in job.params]
    job = jobs.compare(lambda job: torch.cuda.CUDAGraph.replay(job))
    job.model(jobs.tokens(0)).backward()
    capturing = mock.patch("shardq8.kernels.cuda.runtime.is_capturing", return_value=True)
    unchecked = mock.patch("shardq8.optim.checks.check_capture")
    with capturing, unchecked, pytest.raises(RuntimeError, match="leave overlap_step out"):
        job.optimizer.step()


def test_a_cuda_graph_waits_for_the_weights_and_cannot_hold_the_step():
    ranks.run(_graphs, 2)


def _lone_change_of_a_buffer():
    job = jobs.start(True)
    jobs.take_step(job)
    if dist.get_rank() == 0:
        job.module.scale.fill_(2)
        with pytest.raises(LoneCallError, match="change buffers on every rank"):
            job.model(jobs.tokens(1))
    dist.barrier()


def test_a_buffer_that_one_rank_changes_before_the_next_pass_is_refused():
    ranks.run(_lone_change_of_a_buffer, 2)


def _dropped():
    job = jobs.start(True)
    jobs.take_step(job)
    kept, freed = job.params[-2], weakref.ref(job.params[0])
    del job
    ranks.free_dropped_models(ranks.device())
    assert freed() is None
    assert type(kept) is nn.Parameter
    ranks.assert_same_on_all_ranks([kept])


def test_a_model_that_is_dropped_after_its_step_is_freed(on_devices):
    on_devices(_dropped, 2)


def _peer_that_dies():
    job = jobs.start(True)
    job.model(jobs.tokens(0)).backward()
    dist.barrier()
    if dist.get_rank():
        os._exit(0)
    try:
        job.optimizer.step()
    except RuntimeError:  # gloo has noticed already
        return True
    for _ in range(2):
        with pytest.raises(RuntimeError, match="did not arrive"):
            job.module.state_dict()
    return True


def test_weights_that_never_arrive_cannot_be_saved():
    assert ranks.run(_peer_that_dies, 2, may_die=True) == [True, None]


def _encoder():
    layer = nn.TransformerEncoderLayer(64, 2, 64, dropout=0.0, batch_first=True)
    results = []
    for overlaps in (False, True):
        module = copy.deepcopy(layer)
        optimizer = torch.optim.AdamW(module.parameters())
        model, _ = shardq8.shard(module, optimizer, 2, overlap_step=overlaps)
        model(torch.ones(2, 3, 64)).square().sum().backward()
        optimizer.step()
        with torch.no_grad(), torch.profiler.profile() as profile:
            results.append(module.eval()(torch.ones(2, 3, 64)))
        assert "aten::_transformer_encoder_layer_fwd" in {each.name for each in profile.events()}
    assert_identical(*results)


def test_validation_still_takes_torchs_fused_layers(run_ranks):
    run_ranks(_encoder, 2)
