"""Makes a CPU build of torch believe that it has GPUs and NCCL. docs/contributing.md says more.

    ranks.run(function, 2, transport="nccl")              # real GPUs if there are enough
    programs.run(sys.executable, "train.py", **pretend_gpu.environment())

A process cannot go back, so pytest's own never plugs it in.
"""

import collections
import contextlib
import functools
import importlib.machinery
import importlib.util
import os
import re
import sys
import sysconfig
from pathlib import Path

import pytest
import torch

from shardq8.kernels import compiler
from tests.kernels import emulator, native
from tests.pretend_gpu import log, races

HERE = Path(__file__).parent
ROOT = HERE.parent.parent
CI_TORCH = re.search(r"^torch==(\S+)", (ROOT / ".ci/constraints.txt").read_text(), re.M)[1]

_module = _driver = _log = None
_recorders = []
"""The first Activity is for torch.cuda's own peaks, and the rest are of open `watch` blocks."""
_communicators = []


@functools.cache
def library():
    """The built module's path. Without it a test skips, or fails on the torch that CI uses."""
    if sys.platform != "linux" or torch.backends.cuda.is_built():
        pytest.skip("the pretend GPU needs Linux and a CPU build of torch")
    folder = Path(torch.__file__).resolve().parent
    command = [*compiler.find_compiler().command, "-std=c++20", "-O1", "-w", "-shared", "-fPIC"]
    command += [f"-I{folder / 'include'}", f"-I{sysconfig.get_path('include')}"]
    # Some of torch's classes have other members without NDEBUG.
    command += ["-DNDEBUG", "-DUSE_DISTRIBUTED", f"-DFOR_TORCH={torch.version.git_version}"]
    libraries = [f"-L{folder / 'lib'}", "-lc10", "-ltorch_cpu", "-ltorch_python"]
    try:
        return native.build(command, "module.cpp", *libraries, folder=HERE)
    except native.BuildError as error:
        if torch.__version__.partition("+")[0] == CI_TORCH:
            raise
        pytest.skip(f"the pretend GPU does not build on torch {torch.__version__}: {error}")


def environment(devices=2):
    """The variables under which every Python process has pretend GPUs."""
    path = os.pathsep.join(map(str, (HERE.parent / "site", ROOT)))
    return {"PYTHONPATH": path, "PRETEND_GPUS": str(devices), "PRETEND_LIBRARY": str(library())}


def plug_in(path, devices, hollow=False, finds_races=True):
    """With `hollow`, large tensors have no memory, and kernels and collectives do nothing."""
    from tests.pretend_gpu import batch_norm, lightning_ddp, nccl, our_kernels, torch_cuda

    loader = importlib.machinery.ExtensionFileLoader("pretend_gpu", str(path))
    module = importlib.util.module_from_spec(importlib.util.spec_from_loader(loader.name, loader))
    loader.exec_module(module)
    importlib.import_module("torch._dynamo")  # at import it would ask a real GPU for properties
    driver = emulator.stand_in_for_the_driver(hollow)
    module.plug_in(devices, hollow, _note_wait, races.note if finds_races else None)
    global _module, _driver, _log
    _module, _driver, _log = module, driver, log.Log(module) if finds_races else None
    _recorders.append(since_reset := Activity())
    torch_cuda.install(module, devices, _take_memory, since_reset)
    nccl.install(module, hollow, _communicators, _note_connection)
    batch_norm.install()
    if finds_races:
        our_kernels.install(module, _log)
        lightning_ddp.install()


def is_plugged_in():
    return _module is not None


def communicators():
    """This process's NCCL communicators, oldest first. See `nccl.Communicator`."""
    return list(_communicators)


class Activity:
    """What a block of code asked of the device."""

    def __init__(self):
        self.waits = collections.Counter()
        """By cause, and the innermost line of shardq8 that was running, or None."""
        self.launches = 0
        """Of torch's kernels and copies, and of our kernels."""
        self.collectives = 0
        self.launch_order = []
        """For each collective, the `number` of its communicator."""
        self.connections = []
        """A `nccl.Connection` for each that NCCL would have opened."""
        self.peak_bytes = collections.Counter()
        """By a device's index, as `max_memory_allocated` counts: earlier tensors are included."""
        self.peak_pinned_bytes = 0
        """Each allocation is rounded up to a power of two, as torch does."""
        self.log = [] if _log else None
        """A `log.Entry` for each kernel, collective and event. A timed run keeps none."""

    @property
    def device_bytes(self):
        """The bytes that kernels and copies read and wrote in device memory, by their name."""
        moved = collections.Counter()
        for entry in self.log:
            if entry.kind == "kernel" and entry.stream != log.HOST:
                moved[entry.name] += entry.bytes
        return +moved


@contextlib.contextmanager
def watch():
    """Yields an Activity, which is complete after the block."""
    activity, launches, collectives = Activity(), _module.launches(), _module.collectives()
    _driver.take_calls()
    _catch_up()
    _recorders.append(activity)
    _module.keep_log(_log is not None)
    try:
        yield activity
    finally:
        _catch_up()
        _recorders.remove(activity)
        _module.keep_log(_log is not None and len(_recorders) > 1)
        activity.launches = _module.launches() - launches + len(_driver.take_launches())
        activity.collectives = _module.collectives() - collectives


def compute(name, seconds, reads=(), writes=()):
    """Stands for a kernel on the current stream that takes so long, and uses these tensors."""
    _log.compute(name, seconds, reads, writes)


def following_workers():
    """Within this block, the log gives each ThreadPoolExecutor one thread with its own clock."""
    return _log.following_workers()


def pinned_bytes():
    """Those in use now. `torch.cuda.memory_allocated` gives a device's."""
    return _take_memory()[-1]


def _catch_up():
    order, entries = _module.take_launch_order(), _log.take() if _log else []
    for activity in _recorders[1:]:
        activity.launch_order += order
        if entries:
            activity.log += entries
    _take_memory()


def _take_memory():
    """Updates every Activity's peaks. Returns the bytes in use by device, and last the pinned."""
    in_use, (*peaks, pinned_peak) = _module.take_memory()
    for activity in _recorders:
        activity.peak_bytes |= collections.Counter(dict(enumerate(peaks)))
        activity.peak_pinned_bytes = max(activity.peak_pinned_bytes, pinned_peak)
    return in_use


def _note_wait(cause):
    for activity in _recorders[1:]:
        activity.waits[cause, races.running_line("shardq8/")] += 1


def _note_connection(connection):
    for activity in _recorders:
        activity.connections.append(connection)
