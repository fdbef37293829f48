"""The options of the FSDP, ModelParallel and DeepSpeed strategies, given to ours."""

import inspect
import re

import lightning.fabric
import lightning.pytorch
import pytest
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision

import shardq8
import shardq8.fabric

OURS = {
    lightning.pytorch.strategies: shardq8.ShardQ8Strategy,
    lightning.fabric.strategies: shardq8.fabric.ShardQ8Strategy,
}


def _options(*classes):
    return {name for cls in classes for name in inspect.signature(cls).parameters}


@pytest.mark.parametrize(("package", "ours"), OURS.items(), ids=["Trainer", "Fabric"])
def test_each_of_their_options_is_ours_too_or_gets_advice(package, ours):
    peers = package.FSDPStrategy, package.ModelParallelStrategy, package.DeepSpeedStrategy
    shared = _options(ours, package.DDPStrategy)
    theirs = _options(*peers, FullyShardedDataParallel) - shared - {"module", "process_group"}
    assert {"cpu_offload", "offload_optimizer", "tensor_parallel_size"} <= theirs
    for name in theirs:
        with pytest.raises(TypeError, match=f"has no option '{name}'. ") as refusal:
            ours(**{name: MixedPrecision()})
        advised = set(re.findall(r"(\w+)=", str(refusal.value)))
        assert advised <= shared | {"precision"}, "the advice names an option that we lack"


def test_one_error_names_ours_for_all_that_were_given():
    with pytest.raises(TypeError, match=r'(?s)offload="all".*blocks=\[.*stage=2 for SHARD_GRAD_OP'):
        shardq8.ShardQ8Strategy(cpu_offload=True, auto_wrap_policy={int}, sharding_strategy="x")
