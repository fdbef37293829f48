"""Optimizers that hold others, as those for EMA, Lookahead and SAM do."""

from torch.optim import Optimizer


def with_inner(optimizer: object) -> list[Optimizer]:
    """Lists an optimizer and those inside it, outermost first. A wrapper may be any object."""
    found = [optimizer]
    for each in found:
        for value in getattr(each, "__dict__", {}).values():
            for inner in value if type(value) in (list, tuple) else [value]:
                if isinstance(inner, Optimizer) and not any(inner is seen for seen in found):
                    found.append(inner)
    return [each for each in found if isinstance(each, Optimizer)]
