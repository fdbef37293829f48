"""Each launch of the ranks runs many cases. They fork from a process with DeepSpeed imported."""

import copy
import itertools
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardq8
from shardq8.deepspeed import to_universal
from tests import ranks
from tests.integrations.transformers import common
from tests.models import assert_identical, mlp
from tests.optim.placement import deepspeed_on_cpu
from tests.optim.placement.common import RULES

CLIP = 0.05
STAGES = (1, 2, 3)
CASES = list(itertools.product(STAGES, ("fp32", "bf16")))
ELEMENT_WISE = ("adam", "sgd", "rmsprop", "adagrad", "lion", "ademamix")


def _module():
    torch.manual_seed(0)
    return mlp(70, 131, 131, 70)


def _groups(module):
    small = [param for param in module.parameters() if param.dim() == 1]
    large = [param for param in module.parameters() if param.dim() == 2]
    return [{"params": large}, {"params": small, "codec": "fp32", "weight_decay": 0.0}]


def _ours(module, **options):
    # With a large eps the update depends on the gradient's scale, so wrong clipping shows.
    return shardq8.AdamW8bit(_groups(module), lr=0.01, eps=1e-3, weight_decay=1.0, **options)


def _torchs(module):
    return torch.optim.AdamW(_groups(module), lr=0.01, eps=1e-3, weight_decay=1.0)


def _engine(make, stage, precision="fp32", zero=(), **config):
    module = _module()
    sizes = dict.fromkeys(("reduce_bucket_size", "allgather_bucket_size"), 100_000)
    config |= {
        "zero_optimization": {"stage": stage, **sizes, **dict(zero)},
        "bf16": {"enabled": precision == "bf16"},
        "gradient_clipping": CLIP,
    }
    return deepspeed_on_cpu.engine_for(module, make(module), config)


def _loss(model, step):
    """The ranks share one batch, however many they are."""
    batch = torch.randn(12, 70, generator=torch.Generator().manual_seed(step))
    if dist.is_initialized():
        batch = batch.chunk(dist.get_world_size())[dist.get_rank()]
    outputs = model(batch.to(next(model.parameters()).dtype))
    return (outputs.float() - batch).square().mean()


def _train(engine, steps):
    from deepspeed.utils import safe_get_full_fp32_param

    for step in steps:
        engine.backward(_loss(engine, step))
        engine.step()
    return torch.cat([safe_get_full_fp32_param(p).flatten() for p in engine.module.parameters()])


def _flat(module):
    return nn.utils.parameters_to_vector(module.parameters()).detach()


def _alone(make):
    module = _module()
    optimizer = make(module)
    for step in range(6):
        _loss(module, step).backward()
        assert nn.utils.clip_grad_norm_(module.parameters(), CLIP) > CLIP
        optimizer.step()
        optimizer.zero_grad()
    return _flat(module)


def _error(actual, expected):
    """As a share of the way that the weights have come."""
    return (actual - expected).norm() / (expected - _flat(_module())).norm()


def _rule(name):
    return lambda module: RULES[name](_groups(module), lr=1e-3, codec="fp32")


def _refusal(make, stage, then=lambda engine: _train(engine, [0])):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*flat partitions")
        try:
            then(_engine(make, stage))
        except (RuntimeError, RuntimeWarning) as error:
            return str(error)
    return ""


def _with_stable_embedding(module):
    module[0].table = shardq8.StableEmbedding(64, 64)
    return shardq8.AdamW8bit(module.parameters(), min_8bit_size=0)


REFUSED = {
    "LAMB8bit needs each parameter": (_rule("lamb"),),
    "LARS8bit needs each parameter": (_rule("lars"),),
    "Muon8bit needs each parameter": (lambda m: shardq8.Muon8bit([m[0].weight]),),
    "check_grad_overflow": (lambda module: _ours(module, skip_nonfinite=True),),
    "gradient_clipping": (_ours, lambda engine: engine.basic_optimizer.clip_grad_norm_(1.0)),
    "StableEmbedding": (_with_stable_embedding,),
    "below min_8bit_size": (lambda module: shardq8.AdamW8bit(module.parameters()),),
}


def _state_under_zero_init():
    """With the groups that docs/migrating.md advises."""
    config = {"train_micro_batch_size_per_gpu": 4, "zero_optimization": {"stage": 3}}
    config["zero_optimization"]["reduce_bucket_size"] = 100_000
    with deepspeed_on_cpu.imported().zero.Init(config_dict_or_path=config, dtype=torch.float32):
        module = _module()
    sizes = {param: getattr(param, "ds_numel", param.numel()) for param in module.parameters()}
    large = [param for param, size in sizes.items() if size >= 4096]
    small = [param for param, size in sizes.items() if size < 4096]
    optimizer = shardq8.AdamW8bit([{"params": large}, {"params": small, "codec": "fp32"}])
    _train(deepspeed_on_cpu.engine_for(module, optimizer, config), [0])
    return shardq8.state_size(optimizer)


def _on_two_ranks(folder):
    warnings.filterwarnings("error", ".*flat partitions")
    found = {}
    for stage, precision in CASES:
        path, engine = folder / f"{stage}-{precision}", _engine(_ours, stage, precision)
        _train(engine, range(3))
        engine.save_checkpoint(path, "tag")
        resumed = _engine(_ours, stage, precision)
        resumed.load_checkpoint(path)
        found[stage, precision] = {
            "8 bits": _train(engine, range(3, 6)),
            "resumed": _train(resumed, range(3, 6)),
            "fp32": _train(_engine(lambda m: _ours(m, codec="fp32"), stage, precision), range(6)),
            "torch": _train(_engine(_torchs, stage, precision), range(6)),
            "codes": [
                sum(s["exp_avg_codes"].numel() for s in states if "exp_avg_codes" in s)
                for states in (each.basic_optimizer.state.values() for each in (engine, resumed))
            ],
        }
    for name in ELEMENT_WISE:
        engine = _engine(_rule(name), 2)
        found[name] = _train(engine, range(6))
        assert engine.optimizer.optimizer is engine.basic_optimizer, "DeepSpeed replaced it"
        if name == "lion":
            engine.save_checkpoint(folder / name, "tag")
    found["zero.Init"] = _state_under_zero_init()
    found["sub-groups"] = _train(_engine(_ours, 3, zero={"sub_group_size": 4000}), range(6))
    offload = {"offload_optimizer": {"device": "cpu", "pin_memory": False}}
    engine = _engine(_ours, 2, zero=offload, zero_force_ds_cpu_optimizer=False)
    found["offload"] = _train(engine, range(6))
    for (message, (make, *then)), stage in itertools.product(REFUSED.items(), (2, 3)):
        found[message, stage] = _refusal(make, stage, *then)

    module = _module()
    model, optimizer = shardq8.shard(module, _ours(module, codec="fp32"), stage=2)
    for step in range(6):
        _loss(model, step).backward()
        optimizer.clip_grad_norm_(CLIP)
        optimizer.step()
        optimizer.zero_grad()
    return found | {"our stage 2": _flat(module)}


def _with_a_frozen_bias(module):
    module[0].bias.requires_grad_(False)
    return shardq8.AdamW8bit(module.parameters(), min_8bit_size=0)


def _frozen_weights(folder):
    """DeepSpeed's universal loader leaves them as they are, so `to_universal` must warn."""
    for stage in STAGES:
        path, engine = folder / f"frozen-{stage}", _engine(_with_a_frozen_bias, stage)
        engine.backward(_loss(engine, 0))
        engine.step()
        engine.save_checkpoint(path, "tag")
        if dist.get_rank() == 0:
            with pytest.warns(UserWarning, match="frozen parameters, such as '0.bias'"):
                to_universal(path / "tag", path / "universal")
        dist.barrier()


def _on_three_ranks(folder):
    deepspeed_on_cpu.imported()
    _frozen_weights(folder)
    warnings.filterwarnings("error", ".*frozen parameters")
    found = {}
    for stage, precision in CASES:
        path = folder / f"{stage}-{precision}"
        if dist.get_rank() == 0:
            to_universal(path / "tag", path / "universal")
        dist.barrier()
        # With fused=True DeepSpeed casts the step count, as torch's fused optimizers need.
        engine = _engine(
            lambda module, fused=stage == 2: _ours(module, fused=fused),
            stage,
            precision,
            checkpoint={"load_universal": True},
        )
        engine.load_checkpoint(path, "universal")
        weights, optimizer = _train(engine, range(3, 6)), engine.basic_optimizer
        steps = {int(state["step"]) for state in optimizer.state.values()}
        decays = [group["weight_decay"] for group in optimizer.param_groups]
        found[stage, precision] = weights, steps, decays, shardq8.state_size(optimizer)
    if dist.get_rank() == 0:
        with pytest.raises(shardq8.CheckpointError, match="zero_to_fp32"):
            to_universal(folder / "lion/tag", folder / "lion/universal")
        with pytest.raises(FileNotFoundError, match="folder of a tag"):
            to_universal(folder / "lion", folder / "lion/universal")
        with pytest.raises(FileExistsError):
            to_universal(path / "tag", path / "tag")
    return found


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("deepspeed")


@pytest.fixture(scope="module")
def two(folder):
    return common.call(ranks.run, _on_two_ranks, 2, folder)[0]


@pytest.fixture(scope="module")
def three(folder, two):
    return common.call(ranks.run, _on_three_ranks, 3, folder)[0]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_it_follows_torchs_optimizer_in_the_same_engine(two, case):
    found = two[case]
    # In bf16 a last bit of a master weight can flip the rounding of the weight that is used.
    assert _error(found["fp32"], found["torch"]) < (1e-5 if case[1] == "fp32" else 2e-3)
    assert 0 < _error(found["8 bits"], found["torch"]) < 0.02
    large = sum(param.numel() for param in _groups(_module())[0]["params"])
    assert found["codes"] == [pytest.approx(large / 2, abs=4)] * 2


@pytest.mark.parametrize("stage", STAGES)
def test_it_follows_one_process(two, stage):
    assert _error(two[stage, "fp32"]["fp32"], _alone(_torchs)) < 1e-4


@pytest.mark.parametrize("case", CASES, ids=str)
def test_it_resumes_exactly(two, case):
    assert_identical(two[case]["resumed"], two[case]["8 bits"])


@pytest.mark.parametrize("name", ELEMENT_WISE)
def test_other_rules_follow_one_process(two, name):
    assert _error(two[name], _alone(_rule(name))) < 1e-3


@pytest.mark.parametrize("setting", ["sub-groups", "offload"])
def test_other_settings_follow_one_process(two, setting):
    assert _error(two[setting], _alone(_torchs)) < 0.02


def test_a_model_built_under_zero_init_gets_8_bit_state(two):
    large = sum(param.numel() for param in _groups(_module())[0]["params"])
    assert two["zero.Init"].codes == pytest.approx(large, abs=8)  # two moments of half of them


def test_our_stage_2_agrees_with_deepspeeds_under_torchs_optimizer(two):
    assert _error(two["our stage 2"], two[2, "fp32"]["torch"]) < 1e-4


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("message", REFUSED)
def test_what_flat_partitions_would_falsify_is_named(two, message, stage):
    assert message in two[message, stage]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_universal_checkpoint_resumes_on_other_ranks(two, three, case):
    weights, steps, decays, size = three[case]
    assert _error(weights, two[case]["8 bits"]) < 0.02
    assert (steps, decays) == ({6}, [1.0, 0.0])
    assert size.fp32 < size.codes / 10


def test_a_copy_of_a_layer_wise_optimizer_still_steps_vectors():
    optimizer = copy.deepcopy(shardq8.LAMB8bit([nn.Parameter(torch.ones(5000))], lr=0.5))
    (param,) = optimizer.param_groups[0]["params"]
    param.grad = torch.ones(5000)
    optimizer.step()
    torch.testing.assert_close(param.detach(), torch.full((5000,), 0.5))
