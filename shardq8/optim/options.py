"""The options that our optimizers add to torch's, and the way to declare an option once."""

import dataclasses
import textwrap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from inspect import Parameter
from typing import Any

from shardq8 import kernels
from shardq8.codecs import codec_named

MIN_8BIT_SIZE = 4096


def option(default: Any, text: str, **facts: Any) -> Any:
    """Declares a dataclass's field as an option, with the text that `help` shows for it."""
    return dataclasses.field(default=default, metadata={"text": text, **facts})


def options_of(declaration: type) -> list[dataclasses.Field[Any]]:
    return [field for field in dataclasses.fields(declaration) if field.metadata]


def keywords_for(declaration: type) -> Iterator[Parameter]:
    for field in options_of(declaration):
        accepted = field.metadata.get("accepts", field.type)
        yield Parameter(
            field.name, Parameter.KEYWORD_ONLY, default=field.default, annotation=accepted
        )


def documented(docstring: str | None, *declarations: type) -> str:
    """Returns the docstring with the options' descriptions at the end of its Args.

    Given a second declaration, the first one's options are overrides, which may be None.
    """
    before, heading, rest = (docstring or "").rstrip().partition("Args:\n")
    listed, gap, after = rest.partition("\n\n")
    indent = before.rpartition("\n")[2] + "    "
    wrap = textwrap.TextWrapper(100, initial_indent=indent, subsequent_indent=indent + "    ").fill
    texts = {f.name: f.metadata["text"] for f in options_of(declarations[0])}
    for declaration in declarations[1:]:
        texts = {
            name: f"{text} None leaves each optimizer its own." for name, text in texts.items()
        }
        texts |= {field.name: field.metadata["text"] for field in options_of(declaration)}
    lines = "".join("\n" + wrap(f"{name}: {text}") for name, text in texts.items())
    return before + heading + listed + lines + gap + after


def check_flags(declaration: type, values: Mapping[str, Any]) -> None:
    for field in options_of(declaration):
        if field.type is bool and not isinstance(value := values[field.name], bool):
            raise ValueError(f"{field.name} must be True or False, not {value!r}.")


@dataclass(frozen=True)
class OptimizerOptions:
    """Their values live in each param group, where users may change them between steps."""

    codec: str | None = option(
        None, '"lattice", which is the default, "dynamic", "fp32", or for Adam(W) "lattice4".'
    )
    min_8bit_size: int = option(MIN_8BIT_SIZE, "Parameters with fewer elements keep fp32 state.")
    backend: str = option("auto", '"auto", "cpu", "cuda" or "reference".')
    stochastic_rounding: bool = option(True, "Rounds bf16 and fp16 weights stochastically.")
    master_weights: bool = option(False, "Keeps 16 more bits of each 16-bit weight in the state.")
    skip_nonfinite: bool = option(False, "Skips a step on every rank if a gradient is not finite.")
    offload: bool = option(False, "Keeps the state of a GPU's parameters in pinned host memory.")


DEFAULTS = vars(OptimizerOptions())
OPTION_NAMES = tuple(DEFAULTS)


def check_options(group: Mapping[str, Any]) -> None:
    codec_named(group["codec"])
    kernels.require_known(group["backend"])
    size = group["min_8bit_size"]
    if isinstance(size, bool) or not isinstance(size, int) or size < 0:
        raise ValueError(f"min_8bit_size must be an integer of at least 0, not {size!r}.")
    if group["offload"] == "all":
        raise ValueError(
            'offload="all" also moves the weights, so an optimizer cannot do it by itself. Pass it '
            "with stage=3 to shardq8.shard or ShardQ8Strategy."
        )
    check_flags(OptimizerOptions, group)
    if group.get("differentiable"):
        raise ValueError(
            "differentiable=True cannot work with quantized state. Use the torch.optim class."
        )
