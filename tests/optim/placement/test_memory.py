import copy

import pytest
import torch

from benchmarks import memory, sharding
from tests import ranks


def test_the_formulas_hold():
    cases = [("stage 3", "fp32"), ("stage 2, in backward", "fp32")]
    found = map(max, *ranks.run(memory.bytes_per_parameter, 2, cases))
    expected = {case: memory.formula(*case, 2) for case in cases}
    assert dict(zip(cases, found, strict=True)) == pytest.approx(expected, rel=0.1)


def _steps_as_torchs_adamw():
    module, inputs = sharding.stack(2, 8), torch.randn(4, 8)
    plain = copy.deepcopy(module)
    model = torch.nn.parallel.DistributedDataParallel(module, gradient_as_bucket_view=True)
    sharding.torch_in_backward(model, inputs)()
    plain(inputs).sum().backward()
    torch.optim.AdamW(plain.parameters()).step()
    torch.testing.assert_close(module.state_dict(), plain.state_dict())


def test_torchs_optimizer_in_backward_steps_with_our_stand_ins_for_streams():
    ranks.run(_steps_as_torchs_adamw, 1)
