"""Python imports this at the start of every program that a test runs."""

import gc
import os

gc.set_threshold(500_000)  # collecting takes a third of the time of importing torch and Lightning

if "PRETEND_LIBRARY" in os.environ:
    from tests import pretend_gpu

    pretend_gpu.plug_in(os.environ["PRETEND_LIBRARY"], int(os.environ["PRETEND_GPUS"]))
