import importlib
import importlib.util
import sys
import types
from unittest import mock

import pytest


def timm_optimizer(module, name):
    """Without running timm's own `__init__`, which needs torchvision."""
    if not (spec := importlib.util.find_spec("timm")):
        pytest.skip("timm is not installed")
    packages = {name: types.ModuleType(name) for name in ("timm", "timm.optim")}
    (folder,) = spec.submodule_search_locations
    packages["timm"].__path__, packages["timm.optim"].__path__ = [folder], [f"{folder}/optim"]
    with mock.patch.dict(sys.modules, packages):
        return getattr(importlib.import_module(f"timm.optim.{module}"), name)
