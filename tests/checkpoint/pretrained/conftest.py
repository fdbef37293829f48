"""Writes each tiny model's folder once."""

import pytest
from safetensors.torch import load_file
from torch import nn

from tests.checkpoint.pretrained.common import MODELS, build


@pytest.fixture(scope="package")
def folders(tmp_path_factory):
    """Each is bf16. GPT-2's has no head and no prefix, like the real one, and Llama's an index."""
    root = tmp_path_factory.mktemp("pretrained")
    for name in MODELS:
        model = build(name).bfloat16()
        for param in model.parameters():
            nn.init.normal_(param, std=0.1)
        saved = model.transformer if name == "gpt2" else model
        saved.save_pretrained(root / name, max_shard_size="20KB" if name == "llama" else "1GB")
    assert any(".experts.2." in name for name in load_file(root / "mixtral/model.safetensors"))
    return root
