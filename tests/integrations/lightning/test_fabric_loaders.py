"""Under Fabric, each rank's stateful loader gets its own state back."""

import pytest
import torch.distributed as dist
from lightning.fabric import Fabric

from shardq8.fabric import ShardQ8Strategy
from tests import ranks
from tests.integrations.lightning.loaders import Endless


def _fabric(layout):
    strategy = ShardQ8Strategy(checkpoint_layout=layout)
    fabric = Fabric(
        accelerator=ranks.device().type, strategy=strategy, devices=dist.get_world_size()
    )
    fabric.launch()
    return fabric


def _save_and_load(folder):
    for layout in ("single", "sharded"):
        fabric, loader, resumed = _fabric(layout), Endless(), Endless()
        next(batches := iter(loader))
        fabric.save(folder / layout, {"loader": loader, "step": 1})
        assert fabric.load(folder / layout, {"loader": resumed}) == {"step": 1}
        assert next(iter(resumed)).tolist() == next(batches).tolist()


def _on_one_rank(path):
    with pytest.warns(UserWarning, match="every rank gets rank 0's state of .'loader'"):
        _fabric("single").load(path, {"loader": (loader := Endless())})
    return loader.position


def test_each_rank_gets_its_own_state_and_another_number_gets_rank_zeros(on_devices, tmp_path):
    on_devices(_save_and_load, 2, tmp_path)
    assert ranks.run(_on_one_rank, 1, tmp_path / "single") == [4]
