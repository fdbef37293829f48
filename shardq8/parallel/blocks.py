"""Finds a model's blocks: the submodules that are gathered, or recomputed, one at a time."""

import itertools
import re
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator

from torch import Tensor, nn
from torch.nn.utils.parametrize import type_before_parametrizations

from shardq8._compat import torch_private
from shardq8._text import format_bytes
from shardq8.optim.convert import Selector, select_modules

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
_ALTERNATIVES = re.compile(r"expert|head|task|adapter|classifier|branch", re.IGNORECASE)


def find_blocks(model: nn.Module, selectors: Iterable[Selector] | None) -> list[nn.Module]:
    """Returns the blocks, inner ones first. A module that shares a weight is no block."""
    chosen = set(_repeated(model) if selectors is None else _selected(model, selectors))
    paths = Counter(module for _, module in model.named_modules(remove_duplicate=False))
    references = _references(model)
    return [
        module
        for module in inner_first(model)
        if module in chosen
        and module is not model
        and (own := _references(module))
        and all(references[key] == count * paths[module] for key, count in own.items())
    ]


def inner_first(model: nn.Module) -> list[nn.Module]:
    below = [module for child in model.children() for module in inner_first(child)]
    return list(dict.fromkeys([*below, model]))


def _references(module: nn.Module) -> Counter[int]:
    return Counter(id(param) for _, param in module.named_parameters(remove_duplicate=False))


def _can_be_called(module: nn.Module) -> bool:
    holders = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)
    return not isinstance(module, holders) or type(module).forward is not nn.Module.forward


def _repeated(module: nn.Module, name: str = "", is_optional: bool = False) -> Iterator[nn.Module]:
    """Yields the outermost children of a container that have a sibling of their own class.

    The ranks may choose between heads or experts. So in those, only a stack of layers that have
    parts of their own is cut into blocks, as in a student and its teacher.
    """
    named = dict(module.named_children())
    siblings = named.values() if isinstance(module, _CONTAINERS) else ()
    kinds = Counter(map(type_before_parametrizations, siblings))
    is_keyed = isinstance(module, nn.ModuleDict) and not all(map(str.isdigit, named))
    is_named_so = bool(_ALTERNATIVES.search(name))
    is_choice = is_keyed or (
        isinstance(module, nn.ModuleList) and (is_named_so or _end_apart(module))
    )
    is_optional |= is_named_so
    for child_name, child in named.items():
        is_repeated = kinds[type_before_parametrizations(child)] > 1 and _can_be_called(child)
        has_children = any(name != "parametrizations" for name, _ in child.named_children())
        if is_repeated and not is_choice and (has_children or not is_optional):
            yield child
        else:
            yield from _repeated(child, child_name, is_optional or (is_repeated and is_choice))


def _end_apart(layers: nn.ModuleList) -> bool:
    """Whether a list has only linear layers, of which none fits the output of the one before."""
    return all(isinstance(layer, nn.Linear) for layer in layers) and all(
        first.out_features != second.in_features for first, second in itertools.pairwise(layers)
    )


def rounded_by_autocast(block: nn.Module) -> set[Tensor]:
    """Returns the weights that are probably operands of products: matrices, and their biases."""
    found: set[Tensor] = set()
    for module in block.modules():
        own = dict(module.named_parameters(recurse=False))
        matrices = {param for param in own.values() if param.dim() > 1}
        if matrices and not isinstance(module, nn.Embedding | nn.EmbeddingBag | nn.RNNBase):
            found |= matrices | {param for name, param in own.items() if name.endswith("bias")}
    return found


def checked_blocks(module: nn.Module, selectors: Iterable[Selector] | None) -> list[nn.Module]:
    """Returns the blocks of a model, or refuses one that cannot be sharded."""
    if torch_private.names_ignored_by_ddp(module):
        raise ValueError("Stage 3 shards every parameter, and cannot ignore any. Use stage=2.")
    return find_blocks(torch_private.uncompiled(module), selectors)


def warn_if_mostly_outside(model: nn.Module, blocks: Iterable[nn.Module]) -> None:
    """Warns that `offload="all"` saves little, since only blocks stream through the card.

    Embeddings are no reason to warn. They are most of many small models, and are often tied.
    """
    sizes = {param: param.numel() * param.itemsize for param in model.parameters()}
    inside = {param for block in blocks for param in block.parameters()}
    outside = [param for param in sizes if param not in inside]
    tables = [each for each in model.modules() if isinstance(each, nn.Embedding | nn.EmbeddingBag)]
    looked_up = {param for table in tables for param in table.parameters()}
    others = sum(sizes[param] for param in outside if param not in looked_up)
    if inside and 2 * others <= sum(sizes.values()):
        return
    size = sum(sizes[param] * (1 + param.requires_grad) for param in outside)
    warnings.warn(
        f'offload="all" streams blocks through the GPU, and {"most" if inside else "all"} of this '
        f"model's weights are in no block. With their gradients they take {format_bytes(size)} "
        "there at once. Name its layers by type or pattern, as in "
        'blocks=[MyLayer, "encoder.*"], or pass blocks=[] if they fit.',
        stacklevel=1,
    )


def matches(model: nn.Module, selector: Selector) -> bool:
    return any(map(_can_be_called, select_modules(model, selector)))


def _selected(model: nn.Module, selectors: Iterable[Selector]) -> Iterator[nn.Module]:
    for selector in selectors:
        found = [each for each in select_modules(model, selector) if _can_be_called(each)]
        if not found:
            names = [name for name, each in model.named_modules() if name and _can_be_called(each)]
            raise ValueError(
                f"blocks={selector!r} matches no module that has a forward method. Names look "
                f"like {names[:4]}."
            )
        # A pattern such as "layers.*" also fits all that is inside those layers.
        inside = {inner for each in found for inner in each.modules() if inner is not each}
        yield from (each for each in found if each not in inside)
