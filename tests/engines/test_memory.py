import pytest

from benchmarks import memory
from tests import ranks


def test_the_formula_for_fsdp2_holds():
    found = max(ranks.run(memory.bytes_per_parameter, 2, [("FSDP2", "fp32")]))[0]
    assert found == pytest.approx(memory.FORMULAS["FSDP2"](4, memory.STATE_BYTES, 2), rel=0.1)
