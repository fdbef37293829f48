"""A checkpoint that a plain training loop wrote resumes under the keys that such loops use."""

import pytest
import torch
from torch import nn

import shardq8


def _step(model, optimizer, seed):
    optimizer.zero_grad()
    model(
        torch.randn(3, 4, generator=torch.Generator().manual_seed(seed))
    ).square().sum().backward()
    optimizer.step()


@pytest.mark.parametrize(
    ("weights_key", "state_key"),
    [("model", "optim"), ("state_dict", "optimizer"), ("model_state_dict", "optimizer_state_dict")],
)
def test_a_resumed_job_goes_on_as_torchs_does(weights_key, state_key, tmp_path):
    torch.manual_seed(0)
    theirs, ours = nn.Linear(4, 4), nn.Linear(4, 4)
    torchs = torch.optim.AdamW(theirs.parameters(), lr=0.1)
    _step(theirs, torchs, seed=0)
    saved = {weights_key: theirs.state_dict(), state_key: torchs.state_dict(), "epoch": 3}
    torch.save(saved, tmp_path / "last.pt")
    optimizer = shardq8.AdamW8bit(ours.parameters(), codec="fp32")
    assert shardq8.load(tmp_path / "last.pt", ours, optimizer) == {"epoch": 3}
    for seed in (1, 2):
        _step(theirs, torchs, seed)
        _step(ours, optimizer, seed)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
