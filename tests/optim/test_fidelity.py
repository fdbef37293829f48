"""Updates stay close to fp32's, on real gradients and on hostile ones."""

import pytest

from benchmarks import fidelity, streams


def test_lattice_updates_on_a_language_model():
    pytest.importorskip("bitsandbytes")
    results = fidelity.compare("AdamW", streams.language_model(300), ["lattice", "bitsandbytes"])
    assert 0 < results["lattice"].error <= 0.045
    assert results["lattice"].error <= 0.5 * results["bitsandbytes"].error
    assert results["lattice"].peak <= 1.25


def figures(rule, stream, steps=1000):
    return fidelity.compare(rule, streams.HOSTILE[stream](steps), ["lattice"])["lattice"]


@pytest.mark.parametrize("rule", fidelity.RULES)
def test_no_update_explodes_on_hostile_gradients(rule):
    for name, stream in streams.HOSTILE.items():
        results = fidelity.compare(rule, stream(60), ["lattice", "dynamic"])
        assert results["lattice"].peak <= 1.5, name
        # Where the code book loses an outlier's 127 neighbours, LAMB gives it their whole norm.
        assert results["dynamic"].peak <= (128**0.5 if rule == "LAMB" else 2.5), name
        # Nor does dither give a weight kicks of its huge neighbour's size.
        if "outliers" in name or "spike" in name:
            assert results["lattice"].own_peak <= 3, name


@pytest.mark.parametrize("stream", [name for name in streams.HOSTILE if "1e9" not in name])
def test_lattice_error_up_to_outliers_of_a_million(stream):
    assert figures("AdamW", stream).error <= 0.10
    assert figures("AdamW, beta2 0.95", stream, 300).error <= 0.05


@pytest.mark.xfail(strict=True, reason="5.2%: 254 codes must span over 20 octaves")
def test_lattice_error_under_lasting_outliers_with_a_fast_second_moment():
    assert figures("AdamW, beta2 0.95", "outliers of 1e6").error <= 0.05


def test_lattice_follows_a_second_moment_all_the_way_down():
    """At beta2 = 0.999 it takes 9,000 steps to follow a 100-fold drop."""
    assert figures("AdamW", "half drops 100-fold", 12_000).error <= 0.10
