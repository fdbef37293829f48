"""Classes of other libraries convert wherever the update is the same."""

import pytest
import torch

import shardq8
from shardq8.kernels import cache
from tests import ranks
from tests.optim.common import clones, next_update_error, parameters, through_a_file, train
from tests.optim.peers import timm_optimizer
from tests.optim.placement import deepspeed_on_cpu


def assert_converts(make, expected, limit=1e-4):
    converted, plain = (train(make(parameters())) for _ in range(2))
    fresh = shardq8.convert(make(clones(plain)), codec="fp32")
    fresh.load_state_dict(through_a_file(plain.state_dict(), weights_only=False))
    assert type(shardq8.convert(converted, codec="fp32")).__name__ == expected
    assert next_update_error(converted, plain) < limit
    train(fresh, 1, first=100)
    assert next_update_error(fresh, converted, 101) < 1e-4


class WithDefaults(torch.optim.AdamW):
    """As model libraries define them."""

    def __init__(self, params):
        super().__init__(params, lr=0.1, betas=(0.8, 0.9))


class Renamed(WithDefaults):
    pass


class WithAMethod(torch.optim.AdamW):
    def rate(self):
        return self.param_groups[0]["lr"]


def test_a_subclass_converts_if_it_only_sets_defaults():
    for cls in (WithDefaults, Renamed):
        assert_converts(cls, "AdamW8bit")
    with pytest.raises(TypeError, match="subclass would lose"):
        shardq8.convert(WithAMethod(parameters()))


@pytest.mark.parametrize("form", ["8bit", "4bit", "Fp8"])
@pytest.mark.parametrize("rule", ["Adam", "AdamW"])
def test_torchao(rule, form):
    cls = getattr(pytest.importorskip("torchao.optim"), rule + form)

    def make(params):  # small, so that torchao's own state is exact
        return cls(
            [torch.nn.Parameter(p.detach().flatten()[:99]) for p in params],
            lr=0.1,
            weight_decay=0.3,
        )

    with torch.compiler.set_stance("force_eager"):
        assert_converts(make, f"{rule}8bit")
        if form == "8bit":  # test_lattice4.py has the others' quantized state
            assert_converts(lambda params: cls(params, lr=0.1), f"{rule}8bit")


@pytest.mark.parametrize(
    ("module", "name", "expected"),
    [("lion", "Lion", "Lion8bit"), ("adamw", "AdamWLegacy", "AdamW8bit")],
)
def test_timm(module, name, expected):
    cls = timm_optimizer(module, name)
    assert_converts(lambda params: cls(params, lr=0.1, weight_decay=0.3), expected)
    for option in ("caution", "corrected_weight_decay"):
        with pytest.raises(TypeError, match=f"no counterpart of {option}=True"):
            shardq8.convert(cls(parameters(), **{option: True}))


def _fused_adam(decoupled):
    ops = deepspeed_on_cpu.imported().ops
    # Optimising its kernel would take a minute longer.
    cls, builder = ops.adam.FusedAdam, type(ops.op_builder.FusedAdamBuilder())
    flags = [*builder().cxx_args(), "-O0", "-g0"]
    builder.cxx_args = lambda _: flags
    # As one file, its sources parse torch's headers once.
    lines = [f'#include "{builder().deepspeed_src_path(name)}"\n' for name in builder().sources()]
    joined = cache.cached(lines, ".cpp", lambda _: "".join(lines).encode())
    builder.sources = lambda _: [str(joined)]
    options = {"lr": 0.1, "weight_decay": 0.3, "adam_w_mode": decoupled}
    converted, plain = (
        shardq8.convert(cls(parameters(), **options), codec="fp32"),
        cls(parameters(), **options),
    )
    assert type(converted) is (shardq8.AdamW8bit if decoupled else shardq8.Adam8bit)
    for step in range(4):
        assert next_update_error(converted, plain, step) < 1e-4
    with pytest.raises(TypeError, match="bias_correction=False"):
        shardq8.convert(cls(parameters(), bias_correction=False))


def test_deepspeeds_fused_adam():
    for decoupled in (True, False):  # its CPU kernel keeps the first options of a process
        ranks.run(_fused_adam, 1, decoupled, timeout=400)
