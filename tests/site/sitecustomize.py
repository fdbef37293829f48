"""Python imports this at the start of every program that a test runs."""

import gc
import importlib.metadata
import os
import sys

gc.set_threshold(500_000)  # collecting takes a third of the time of importing torch and Lightning

# Lightning would import these, which only the dev extra brings, and take half as long again.
_HIDDEN = ("matplotlib", "scipy", "transformers")
_version = importlib.metadata.version


def _version_unless_hidden(name):
    if name in _HIDDEN:
        raise importlib.metadata.PackageNotFoundError(name)
    return _version(name)


importlib.metadata.version = _version_unless_hidden
sys.modules.update(dict.fromkeys(_HIDDEN))

if "PRETEND_LIBRARY" in os.environ:
    from tests import pretend_gpu

    pretend_gpu.plug_in(os.environ["PRETEND_LIBRARY"], int(os.environ["PRETEND_GPUS"]))
