"""Why an optimizer's step has begun and not ended. Its weights may then not be saved."""

import enum


class Unfinished(enum.Enum):
    FAILED_STEP = (
        "The last optimizer step failed half way, so some weights are stepped and others are not. "
        "They can be neither saved nor stepped again. Resume from the last checkpoint."
    )
    FAILED_BACKWARD = (
        "The last backward pass failed half way, and step_in_backward=True had stepped some of the "
        "weights by then. They can be neither saved nor stepped again. Resume from the last "
        "checkpoint."
    )
    DISCARDED = (
        "A gradient was zeroed or dropped between backward and step(), but step_in_backward=True "
        "had stepped with it by then. To skip a batch, look at the loss before backward. To freeze "
        "a parameter, call requires_grad_(False). Resume from the last checkpoint."
    )
    AWAITS_STEP = (
        "With step_in_backward=True the last backward pass has stepped these weights, and "
        "optimizer.step() must come next. To accumulate gradients, set "
        "model.require_backward_grad_sync = False for all passes but the last, or use Fabric's "
        "no_backward_sync. With several optimizers, freeze the parameters that a pass is not meant "
        "to step."
    )
