"""What users may rely on. It can gain a name or an optional argument, and never lose one."""

import importlib
import inspect
import pydoc
import re

import pytest
import torch

import shardq8
from tests.docs.pages import text_of

OPTIONS = (
    "codec=None, min_8bit_size=4096, backend='auto', stochastic_rounding=True, "
    "master_weights=False, skip_nonfinite=False, offload=False"
)
_ADAM = "lr=0.001, betas=(0.9, 0.999), eps=1e-08"
_FLAGS = "maximize=False, capturable=False, foreach=None, fused=None"
_TORCHS = "maximize=False, capturable=False, differentiable=False"
RULES = {
    "AdEMAMix": "lr=0.001, betas=(0.9, 0.999, 0.9999), alpha=5.0, t_alpha=None, t_beta3=None, "
    f"eps=1e-08, weight_decay=0.01, *, {_FLAGS}",
    "Adagrad": "lr=0.01, lr_decay=0, weight_decay=0, initial_accumulator_value=0, eps=1e-10, "
    "foreach=None, *, maximize=False, differentiable=False, fused=None, capturable=False",
    "Adam": f"{_ADAM}, weight_decay=0, amsgrad=False, *, foreach=None, {_TORCHS}, fused=None, "
    "decoupled_weight_decay=False",
    "AdamW": f"{_ADAM}, weight_decay=0.01, amsgrad=False, *, maximize=False, foreach=None, "
    "capturable=False, differentiable=False, fused=None",
    "Adamax": "lr=0.002, betas=(0.9, 0.999), eps=1e-08, weight_decay=0, foreach=None, *, "
    "maximize=False, differentiable=False, capturable=False",
    "LAMB": f"{_ADAM}, weight_decay=0.0, *, trust_coefficient=1.0, trust_clip=False, {_FLAGS}",
    "LARS": "lr=0.001, momentum=0.9, dampening=0.0, weight_decay=0.0, nesterov=False, *, "
    f"trust_coefficient=0.02, trust_clip=False, {_FLAGS}",
    "Lion": f"lr=0.0001, betas=(0.9, 0.99), weight_decay=0.0, *, {_FLAGS}",
    "Muon": "lr=0.001, weight_decay=0.1, momentum=0.95, nesterov=True, "
    "ns_coefficients=(3.4445, -4.775, 2.0315), eps=1e-07, ns_steps=5, adjust_lr_fn=None, *, "
    "capturable=False, maximize=False",
    "NAdam": "lr=0.002, betas=(0.9, 0.999), eps=1e-08, weight_decay=0, momentum_decay=0.004, "
    f"decoupled_weight_decay=False, *, foreach=None, {_TORCHS}",
    "RAdam": f"{_ADAM}, weight_decay=0, decoupled_weight_decay=False, *, foreach=None, {_TORCHS}",
    "RMSprop": "lr=0.01, alpha=0.99, eps=1e-08, weight_decay=0, momentum=0, centered=False, "
    "capturable=False, foreach=None, maximize=False, differentiable=False, *",
    "SGD": "lr=0.001, momentum=0, dampening=0, weight_decay=0, nesterov=False, *, maximize=False, "
    "foreach=None, differentiable=False, fused=None, capturable=False",
}
METHODS = {"clip_grad_norm_", "grad_norm", "skipped_steps"}
PASSED_ON = (
    "min_8bit_size=None, backend=None, stochastic_rounding=None, master_weights=None, "
    "skip_nonfinite=None, offload=None"
)
OF_THE_JOB = (
    "step_in_backward=False, clip_value=None, compress=False, shard_size=None, blocks=None, "
    "activation_checkpointing=False, overlap_step=False"
)
KEYWORDS = f"codec=None, {PASSED_ON}, fp32_state=(), {OF_THE_JOB}, **ddp_options"
STRATEGY = (
    "stage=1, codec=None, fp32_state=(), checkpoint_layout='single', *, "
    f"gradient_as_bucket_view=True, {PASSED_ON}, {OF_THE_JOB}, **kwargs"
)
CALLBACKS = {
    "QuantizedCheckpoint": ("*args, layout=None, background=False, **kwargs", set()),
    "StateSizeMonitor": ("verbose=True", set()),
}
# Each name's arguments and, for a class, the attributes that it adds to other libraries' bases.
SURFACE = {
    "shardq8": {
        **{f"{rule}8bit": (f"params, {own}, {OPTIONS}", METHODS) for rule, own in RULES.items()},
        "Adagrad8bit": (f"params, {RULES['Adagrad']}, {OPTIONS}", METHODS | {"share_memory"}),
        "CheckpointError": (None, set()),
        "LoneCallError": ("call, rank, others, way_out=''", set()),
        "ShardQ8Strategy": (STRATEGY, {"stage", "strategy_name"}),
        "StableEmbedding": ("num_embeddings, embedding_dim, *args, **kwargs", set()),
        "__version__": (None, None),
        "convert": ("optimizer, **options", None),
        "dequantize": ("quantized, *, backend='auto'", None),
        "export_state_dict": ("state_dict", None),
        "gathered": ("module", None),
        "load": ("path, model, optimizer=None, *, strict=True, weights_only=True", None),
        "moments": ("optimizer, param", None),
        "quantize": (
            "tensor, code_book='dynamic', *, signed=True, block_size=256, backend='auto'",
            None,
        ),
        "save": (
            "path, model, optimizer=None, layout='single', extra=None, *, background=False, "
            "max_shard_size='5GB'",
            None,
        ),
        "shard": (f"model, optimizer, stage=1, process_group=None, *, {KEYWORDS}", None),
        "state_size": ("optimizer", None),
    },
    "shardq8.callbacks": CALLBACKS,
    "shardq8.deepspeed": {"to_universal": ("checkpoint, output", None)},
    "shardq8.fabric": {"ShardQ8Strategy": (STRATEGY, {"stage"})},
    "shardq8.pytorch_lightning": {
        **CALLBACKS,
        "ShardQ8Strategy": (STRATEGY, {"stage", "strategy_name"}),
    },
    "shardq8.transformers": {"shard": (f"target, /, stage=1, *, {KEYWORDS}", None)},
}


def _arguments(value):
    function = value.__init__ if inspect.isclass(value) else value
    if not inspect.isfunction(function):
        return None
    found = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in found if each.name != "self"]
    return str(inspect.Signature(bare))[1:-1]


def _added_attributes(value):
    if not inspect.isclass(value):
        return None
    foreign = [base for base in value.__mro__ if not base.__module__.startswith("shardq8")]
    added = set(dir(value)).difference(*map(dir, foreign))
    return {name for name in added if not name.startswith("_")}


@pytest.mark.parametrize("name", SURFACE)
def test_the_surface_is_what_was_promised(name):
    module = importlib.import_module(name)
    values = {each: getattr(module, each) for each in module.__all__}
    found = {each: (_arguments(value), _added_attributes(value)) for each, value in values.items()}
    assert found == SURFACE[name]


@pytest.mark.parametrize("rule", RULES)
def test_help_shows_the_arguments_and_defaults_that_an_optimizer_takes(rule):
    cls, params = getattr(shardq8, f"{rule}8bit"), [torch.zeros(2, 2)]
    shown = inspect.signature(cls).bind(params)
    shown.apply_defaults()
    assert cls(*shown.args, **shown.kwargs).defaults == cls(params).defaults
    page = pydoc.render_doc(cls, renderer=pydoc.plaintext)
    assert all(name in page.partition("__init__")[0] for name in shown.arguments)


def _first_cells(text):
    """Only a table's first column counts, since words such as "load" are all over a page."""
    return re.findall(r"`([\w.]+)[^`]*`", " ".join(re.findall(r"^\| (.*?) \|", text, re.MULTILINE)))


def _undocumented(page):
    """The public names, and the options of `shard`, that have no row."""
    names, options = page.split("## Options")
    classes = text_of("optimizers.md").split("## Classes")[1].split("\n#")[0]
    public = {f"{module}.{name}" for module, members in SURFACE.items() for name in members}
    listed = {f"shardq8.{name}" for name in _first_cells(names + classes)}
    assert listed <= public
    keywords = set(re.findall(r"(\w+)=", SURFACE["shardq8"]["shard"][0])) - {"process_group"}
    methods = {name for name in METHODS if f"`{name}`" not in names}
    return (public - listed) | (keywords - set(_first_cells(options))) | methods


def test_the_api_page_names_all_of_it():
    assert _undocumented(text_of("api.md")) == set()


def test_no_row_of_the_api_page_can_go_unnoticed():
    page = text_of("api.md")
    rows = re.findall(r"^\| `.*\n", page, re.MULTILINE)
    assert len(rows) > 25
    assert [row for row in rows if not _undocumented(page.replace(row, ""))] == []
