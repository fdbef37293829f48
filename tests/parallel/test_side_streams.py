import pytest
import torch

import shardq8


def _train(delay):
    torch.manual_seed(0)
    weight = torch.randn(1 << 20, device="cuda", requires_grad=True)
    grads = torch.randn(4, 1 << 20, device="cuda")
    optimizer = shardq8.AdamW8bit([weight], backend="cuda")
    weight.grad = torch.zeros_like(weight)
    for grad in grads:
        delay()
        weight.grad.copy_(grad)
        optimizer.step()
    return weight.detach().cpu()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
def test_the_step_queues_behind_the_work_of_a_side_stream():
    expected = _train(lambda: None)
    with torch.cuda.stream(torch.cuda.Stream()):
        # A launch on any other stream would overtake the copy that this holds up.
        actual = _train(lambda: torch.cuda._sleep(50_000_000))
    assert torch.equal(actual, expected)
