import pytest

from benchmarks import memory
from tests import ranks


def test_the_formulas_hold():
    cases = [("FSDP2", "fp32"), ("DDP, in backward", "bf16")]
    found = map(max, *ranks.run(memory.bytes_per_parameter, 2, cases))
    expected = {case: memory.formula(*case, 2) for case in cases}
    assert dict(zip(cases, found, strict=True)) == pytest.approx(expected, rel=0.1)
