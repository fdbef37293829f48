"""What users may rely on. It can gain a name or an optional argument, and never lose one."""

import importlib
import inspect
import re

import pytest

from tests import programs

OPTIONS = (
    "params, *args, codec=None, min_8bit_size=4096, backend='auto', stochastic_rounding=True, "
    "master_weights=False, skip_nonfinite=False, offload=False, **kwargs"
)
METHODS = {"clip_grad_norm_", "grad_norm", "skipped_steps"}
PASSED_ON = (
    "min_8bit_size=None, backend=None, stochastic_rounding=None, master_weights=None, "
    "skip_nonfinite=None, offload=None, step_in_backward=False, clip_value=None, compress=False, "
    "shard_size=None, blocks=None"
)
STRATEGY = (
    "stage=1, codec=None, fp32_state=(), checkpoint_layout='single', *, "
    f"gradient_as_bucket_view=True, {PASSED_ON}, **kwargs"
)
CALLBACKS = {
    "QuantizedCheckpoint": ("*args, layout=None, background=False, **kwargs", set()),
    "StateSizeMonitor": ("verbose=True", set()),
}
_TABLE_OF_CLASSES = re.search(
    r"## Classes\n\n(.*?)\n\n", (programs.ROOT / "docs/optimizers.md").read_text(), re.DOTALL
)[1]
# A later class is promised by its row in the manual.
RULES = {"Adam", "AdamW", "SGD", "RMSprop", "Lion", "AdEMAMix", "LAMB", "LARS"}
RULES.update(re.findall(r"`(\w+)8bit`", _TABLE_OF_CLASSES))
# Each name's arguments and, for a class, the attributes that it adds to other libraries' bases.
SURFACE = {
    "shardq8": {
        **{f"{rule}8bit": (OPTIONS, METHODS) for rule in RULES},
        "Adagrad8bit": (OPTIONS, METHODS | {"share_memory"}),
        "CheckpointError": (None, set()),
        "ShardQ8Strategy": (STRATEGY, {"strategy_name"}),
        "StableEmbedding": ("num_embeddings, embedding_dim, *args, **kwargs", set()),
        "__version__": (None, None),
        "convert": ("optimizer, **options", None),
        "dequantize": ("quantized, *, backend='auto'", None),
        "export_state_dict": ("state_dict", None),
        "load": ("path, model, optimizer=None, *, weights_only=True", None),
        "moments": ("optimizer, param", None),
        "quantize": (
            "tensor, code_book='dynamic', *, signed=True, block_size=256, backend='auto'",
            None,
        ),
        "save": (
            "path, model, optimizer=None, layout='single', extra=None, *, background=False",
            None,
        ),
        "shard": (
            "model, optimizer, stage=1, process_group=None, *, codec=None, fp32_state=(), "
            f"{PASSED_ON}, **ddp_options",
            None,
        ),
        "state_size": ("optimizer", None),
    },
    "shardq8.callbacks": CALLBACKS,
    "shardq8.deepspeed": {"to_universal": ("checkpoint, output", None)},
    "shardq8.fabric": {"ShardQ8Strategy": (STRATEGY, set())},
    "shardq8.pytorch_lightning": {**CALLBACKS, "ShardQ8Strategy": (STRATEGY, {"strategy_name"})},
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


def test_the_api_page_names_all_of_it():
    page = (programs.ROOT / "docs/api.md").read_text() + _TABLE_OF_CLASSES
    names = {name for module in SURFACE.values() for name in module} | METHODS
    assert [name for name in names if name not in page] == []
