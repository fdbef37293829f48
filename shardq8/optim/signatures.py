"""Shows each optimizer's real arguments to `help`, to editors and to LightningCLI."""

import inspect
from collections.abc import Iterator
from inspect import Parameter
from typing import Any

from shardq8.optim import arguments
from shardq8.optim.optimizer import Optimizer8bit, family_of
from shardq8.optim.options import OptimizerOptions, documented, keywords_for


def publish(cls: type[Optimizer8bit]) -> None:
    """Gives the class a constructor of its own, so that a user's subclass can show another."""

    def __init__(self: Optimizer8bit, *args: Any, **kwargs: Any) -> None:
        super(cls, self).__init__(*args, **kwargs)

    __init__.__qualname__ = f"{cls.__name__}.__init__"
    __init__.__doc__ = documented(Optimizer8bit.__doc__, OptimizerOptions)
    vars(__init__)["__signature__"] = inspect.Signature(list(_parameters(cls)))
    cls.__init__ = __init__  # type: ignore[method-assign]


def _parameters(cls: type[Optimizer8bit]) -> Iterator[Parameter]:
    base: Any = next(each for each in cls.__mro__ if not issubclass(each, Optimizer8bit))
    flags: dict[str, bool | None] = dict.fromkeys(family_of(cls).added_flags, False)
    for each in inspect.signature(arguments.declaring(base).__init__).parameters.values():
        if each.kind is Parameter.VAR_KEYWORD:
            flags |= arguments.FLAGS
        else:
            yield each
    for name, default in flags.items():
        kind = bool | None if default is None else bool
        yield Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=kind)
    yield from keywords_for(OptimizerOptions)
