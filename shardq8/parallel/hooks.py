import weakref
from collections.abc import Callable, Iterable

from torch import Tensor
from torch.utils.hooks import RemovableHandle


def on_each_gradient(
    params: Iterable[Tensor], method: weakref.WeakMethod[Callable[[Tensor], None]]
) -> list[RemovableHandle]:
    """The method is held weakly: a parameter must not keep a discarded wrapper at work."""

    def hook(param: Tensor) -> None:
        if alive := method():
            alive(param)

    handles = []
    for param in (each for each in params if each.is_floating_point() or each.is_complex()):
        trainable = param.requires_grad  # a frozen parameter may be unfrozen at any time
        handles.append(param.requires_grad_().register_post_accumulate_grad_hook(hook))
        param.requires_grad_(trainable)
    return handles


def move_last(handle: RemovableHandle) -> bool:
    """Puts a hook behind the others of its tensor. Returns whether it had to move."""
    hooks = handle.hooks_dict_ref()
    if hooks is None or next(reversed(hooks)) == handle.id:
        return False
    hooks[handle.id] = hooks.pop(handle.id)  # autograd does not see `move_to_end`
    return True
