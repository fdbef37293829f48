"""At stage 3, the submodules whose weights are gathered together."""

from collections import Counter
from collections.abc import Iterator, Sequence

from torch import nn

from shardq8.optim.convert import Selector, select_modules

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


def find_blocks(model: nn.Module, selectors: Sequence[Selector] | None) -> list[nn.Module]:
    """Inner ones first. One that shares a weight with the rest of the model stays with the rest."""
    chosen = set(_repeated(model) if selectors is None else _selected(model, selectors))
    paths = Counter(module for _, module in model.named_modules(remove_duplicate=False))
    uses = _uses(model)
    return [
        module
        for module in inner_first(model)
        if module in chosen
        and module is not model
        and (own := _uses(module))
        and all(uses[key] == count * paths[module] for key, count in own.items())
    ]


def inner_first(model: nn.Module) -> list[nn.Module]:
    below = [module for child in model.children() for module in inner_first(child)]
    return list(dict.fromkeys([*below, model]))


def _uses(module: nn.Module) -> Counter[int]:
    return Counter(id(param) for _, param in module.named_parameters(remove_duplicate=False))


def _can_be_called(module: nn.Module) -> bool:
    holders = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)
    return not isinstance(module, holders) or type(module).forward is not nn.Module.forward


def _repeated(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost children of a container that have a sibling of their own class."""
    children = list(module.children())
    # FSDP2 hooks a block's output, and an in-place activation after it would drop that hook.
    in_place = any(getattr(child, "inplace", False) for child in children)
    kinds = Counter(map(type, children) if isinstance(module, _CONTAINERS) and not in_place else ())
    for child in children:
        if kinds[type(child)] > 1 and _can_be_called(child):
            yield child
        else:
            yield from _repeated(child)


def _selected(model: nn.Module, selectors: Sequence[Selector]) -> Iterator[nn.Module]:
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
