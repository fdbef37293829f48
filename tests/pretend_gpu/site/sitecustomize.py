"""Python imports this at start-up, under `pretend_gpu.environment()`."""

import os

from tests import pretend_gpu

pretend_gpu.plug_in(os.environ["PRETEND_LIBRARY"], int(os.environ["PRETEND_GPUS"]))
