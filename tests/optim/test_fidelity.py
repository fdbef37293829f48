"""Updates stay close to fp32's on real gradients."""

import pytest

from benchmarks import fidelity, streams


def test_lattice_updates_on_a_language_model():
    pytest.importorskip("bitsandbytes")
    results = fidelity.adamw(streams.language_model(300))
    assert 0 < results["lattice"].error <= 0.045
    assert results["lattice"].error <= 0.5 * results["bitsandbytes"].error
    assert results["lattice"].peak <= 1.25
