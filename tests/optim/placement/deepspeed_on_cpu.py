import functools
import gc
import os
import warnings


def imported():
    # Its own calls. Each rank makes these errors when it starts, perhaps after the import.
    warnings.filterwarnings("ignore", "`torch.distributed.*_tensor` is deprecated")
    return _imported()


@functools.cache
def _imported():
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed

    # It would take minutes to build, and would bypass gloo.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    gc.freeze()  # it collects garbage several times per engine, which would be most of a test
    return deepspeed


def engine_for(module, optimizer, config):
    """A DeepSpeed engine over the gloo group that is already up."""
    deepspeed = imported()
    defaults = {"train_micro_batch_size_per_gpu": 4, "zero_allow_untested_optimizer": True}
    return deepspeed.initialize(model=module, optimizer=optimizer, config=defaults | config)[0]
