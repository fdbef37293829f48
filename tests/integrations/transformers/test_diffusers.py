"""A model of diffusers goes from its own kind of folder to its own kind of folder."""

import functools
import os
import re

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch import nn

import shardq8
from tests import ranks
from tests.checkpoint.test_safetensors import export
from tests.integrations.transformers import common as hf
from tests.integrations.transformers import exports
from tests.integrations.transformers.exports import content, error_of_convert, on_rank_0
from tests.models import assert_identical
from tests.optim.placement.common import logged
from tests.parallel.fsdp import harness


def _unet(seed=0, **changes):
    from diffusers import UNet2DModel

    torch.manual_seed(seed)
    blocks = {"down_block_types": ["DownBlock2D"] * 2, "up_block_types": ["UpBlock2D"] * 2}
    sizes = {"block_out_channels": [4, 4], "norm_num_groups": 2, "layers_per_block": 1}
    return UNet2DModel(**blocks, **sizes, add_attention=False, **changes)


def _read(folder):
    return type(_unet()).from_pretrained(folder)


def _train(job, unet):
    model, optimizer = job.wrap(unet)
    for step in range(2):
        torch.manual_seed(10 * step + dist.get_rank())
        harness.step(optimizer, model(torch.randn(2, 3, 4, 4), step).sample.square().mean())
    return model, optimizer


def _round_trip(root):
    _train(harness.Job(0), expected := _unet())
    for size in ("1GB", "9KB"):
        on_rank_0(lambda: _unet().save_pretrained(root / size, max_shard_size=size))  # noqa: B023
        with torch.device("meta"):
            unet = _unet(seed=1)
        shardq8.load(root / size, unet)
        model, optimizer = _train(harness.Job(3), unet)
        trained = harness.snapshot(unet)
        torch.testing.assert_close(trained, harness.snapshot(expected), atol=1e-4, rtol=0)
        export(root / size, model, "9KB" if size == "1GB" else "1GB")
        assert_identical(harness.snapshot(_read(root / size)), trained)
    with logged() as lines:
        unet.save_pretrained(root / "ours")
    assert not lines, "it has no need to gather the model"
    with shardq8.gathered(unet):
        on_rank_0(unet.save_pretrained, root / "theirs")
    assert_identical(content(root / "ours"), content(root / "theirs"))
    assert_identical(content(root / "9KB"), content(root / "theirs"))
    unet.save_pretrained(root / "pickled", safe_serialization=False)
    assert "diffusion_pytorch_model.bin" in os.listdir(root / "pickled")
    shardq8.save(root / "checkpoint", model, optimizer, "sharded")


def _converts(root):
    theirs = content(root / "theirs")
    assert error_of_convert(root, "checkpoint", root / "new", f"--config={root}/ours") is None
    assert_identical(content(root / "new"), theirs)
    _unet(seed=2).save_pretrained(root / "old")
    assert "--force" in error_of_convert(root, "checkpoint", root / "old")
    assert error_of_convert(root, "checkpoint", root / "old", "--force") is None
    assert_identical(content(root / "old"), theirs)
    _unet(in_channels=5).save_config(root / "other")
    assert "do not fit the UNet2DModel" in error_of_convert(root, "checkpoint", root / "other")
    with pytest.raises(FileExistsError, match="diffusers' files, which these weights would not"):
        export(root / "old", nn.Linear(2, 2))
    assert_identical(content(root / "old"), theirs)


def test_it_loads_trains_exports_and_converts(tmp_path):
    hf.call(_unet_is_imported)
    hf.run(_round_trip, 2, tmp_path)
    hf.call(_converts, tmp_path)


def _vae(seed=0, with_adapter=False):
    from diffusers import AutoencoderKL
    from peft import LoraConfig

    torch.manual_seed(seed)
    vae = AutoencoderKL(block_out_channels=[4], norm_num_groups=2)
    if with_adapter:
        vae.add_adapter(LoraConfig(r=2, target_modules=["to_q"]))
    return vae


def _with_old_names_and_an_adapter(root):
    """The autoencoders of Stable Diffusion 1 and 2 were published with these names."""
    if dist.get_rank() == 0:
        _vae().save_pretrained(root / "base")
        weights = load_file(file := root / "base/diffusion_pytorch_model.safetensors")
        old = {"to_q": "query", "to_k": "key", "to_v": "value", "to_out.0": "proj_attn"}
        rename = functools.partial(re.sub, "|".join(old), lambda found: old[found[0]])
        save_file({rename(name): each.clone() for name, each in weights.items()}, file)
    dist.barrier()
    shardq8.load(root / "base", vae := _vae(seed=1, with_adapter=True))
    model, _ = exports.sharded(vae)
    images = torch.randn(1, 3, 4, 4)
    expected = type(vae).from_pretrained(root / "base")(images).sample
    torch.testing.assert_close(vae(images).sample, expected)

    shardq8.save(root / "checkpoint", model)
    with logged() as lines:
        export(root / "as it is", model)
    assert ["fuse_lora()" in line for line in lines] == [True] * (dist.get_rank() == 0)
    with shardq8.gathered(vae):
        on_rank_0(vae.save_lora_adapter, root / "adapter")
    vae.fuse_lora()
    vae.unload_lora()
    with logged() as lines:
        export(root / "fused", model)
    assert not lines
    torch.testing.assert_close(type(vae).from_pretrained(root / "fused")(images).sample, expected)


def _names_a_way_out(root):
    error = error_of_convert(root, "checkpoint", root / "out", f"--config={root}/base")
    assert "call save_lora_adapter" in error
    (root / "model_index.json").write_text("{}")
    with pytest.raises(shardq8.CheckpointError, match="Pass the subfolder of one model"):
        shardq8.load(root, _vae())
    for size in ("1GB", "9KB"):
        _vae().save_pretrained(root / size, variant="fp16", max_shard_size=size)
        with pytest.raises(shardq8.CheckpointError, match="its own path, such as") as caught:
            shardq8.load(root / size, vae := _vae(seed=1))
        shardq8.load(root / size / caught.value.__notes__[-1].split("'")[1], vae)
        assert_identical(harness.snapshot(vae), harness.snapshot(_vae()))


def test_old_names_adapters_variants_and_pipelines(tmp_path):
    hf.call(_unet_is_imported)
    hf.run(_with_old_names_and_an_adapter, 2, tmp_path)
    hf.call(_names_a_way_out, tmp_path)


def _unet_is_imported():
    _unet()  # once, in the process from which the ranks fork


def _from_gpus(root):
    exports.sharded(unet := _unet())
    assert unet.device == ranks.device()
    export(root / "ours", unet)
    on_rank_0(_unet().save_pretrained, root / "theirs")
    assert_identical(content(root / "ours"), content(root / "theirs"))


@pytest.mark.nccl
def test_it_is_exported_from_gpus(tmp_path):
    hf.run(_from_gpus, 2, tmp_path, transport="nccl")


def _killed_anywhere(root, old_size, new_size, changes):
    old, new, folder = _unet(), _unet(seed=1, **changes), root / "model"
    old.save_pretrained(folder, max_shard_size=old_size)
    versions = []
    for state in exports.states_during(folder, lambda: export(folder, new, new_size), root / "at"):
        if not (state / "config.json").exists():
            assert changes
            continue
        loaded = _read(state)
        model = new if loaded.conv_in.weight.equal(new.conv_in.weight) else old
        assert loaded.config.norm_eps == model.config.norm_eps
        assert_identical(dict(loaded.state_dict()), dict(model.state_dict()))
        versions.append(model is new)
    assert versions == sorted(versions)
    assert set(versions) == {False, True}


@pytest.mark.parametrize(
    ("old", "new", "changes"),
    [("30KB", "30KB", {}), ("30KB", "1GB", {}), ("1GB", "30KB", {"norm_eps": 0.1})],
)
def test_a_kill_never_mixes_two_models(old, new, changes, tmp_path):
    hf.call(_killed_anywhere, tmp_path, old, new, changes)
