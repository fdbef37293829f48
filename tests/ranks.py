"""Runs a function on real processes, connected over loopback."""

import contextlib
import functools
import gc
import hashlib
import io
import logging
import multiprocessing
import os
import runpy
import sys
import tempfile
import time
import traceback
import warnings
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from shardq8.comm import side_group
from shardq8.kernels import selfcheck
from shardq8.parallel import buckets
from tests import pretend_gpu, programs
from tests.kernels import precompiled
from tests.pretend_gpu import races
from tests.strict_collectives import strict_collectives

# Forking from a server that has these imported starts a rank in milliseconds.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["tests.preloaded"])
SHARING = "RANKS_SHARE_GPUS_OVER"
"""Set to "nccl" or "gloo", this variable lets ranks that outnumber the GPUs share the first."""
_device = torch.device("cpu")


def device():
    """Where this rank's model belongs."""
    return _device


def run(function, size, *args, transport="gloo", timeout=120, may_die=False):
    """Returns each rank's result. With `may_die`, a rank that was killed gives None.

    `transport` is "gloo", "nccl", "strict" for gloo behind the strict double, or "direct" for gloo
    with a test's small tensors sent as large ones would be. Under "nccl" each rank has a GPU: a
    pretend one, unless the machine has enough. As in many scripts, nothing calls `set_device`.
    A race between the streams of a pretend GPU fails the run.
    """
    with (
        races.forbidden() as variables,
        started(function, size, args, transport, variables) as (ranks, folder),
    ):
        deadline = time.monotonic() + timeout
        for process in ranks:
            process.join(max(deadline - time.monotonic(), 0))
        stuck = [rank for rank, process in enumerate(ranks) if process.is_alive()]
        require_no_failure(folder)
        assert not stuck, f"ranks {stuck} were still running after {timeout} s"
        results = [Path(folder, f"{rank}.result") for rank in range(size)]
        assert may_die or all(map(Path.exists, results)), [each.exitcode for each in ranks]
        return [torch.load(r, "cpu", weights_only=False) if r.exists() else None for r in results]


def gpus_for(size):
    """The transport, and the pretend GPU's library if it is needed. It may skip the test."""
    gpus = torch.cuda.device_count()
    if gpus >= size:
        return "nccl", None
    transport = "shared" if SHARING in os.environ else "nccl"
    return transport, None if transport == "shared" and gpus else pretend_gpu.library()


@contextlib.contextmanager
def started(function, size, args, transport, variables=()):
    """Yields the processes and the folder for their results. It kills those that are left."""
    transport, pretend = gpus_for(size) if transport == "nccl" else (transport, None)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        details = (size, folder, transport, pretend, os.environ | dict(variables), function, args)
        ranks = [CONTEXT.Process(target=_main, args=(rank, *details)) for rank in range(size)]
        try:
            for process in ranks:
                process.start()
            yield ranks, folder
        finally:
            for process in ranks:
                if process.is_alive():
                    process.kill()


def require_no_failure(folder):
    failures = sorted(Path(folder).glob("*.failed"), key=os.path.getmtime)
    assert not failures, f"rank {failures[0].stem} failed:\n{failures[0].read_text()}"


def run_script(script, size, *arguments):
    """What rank 0 prints, as under torchrun, without the seconds that starting Python takes."""
    return run(_script, size, programs.free_port(), script, arguments, timeout=400)[0]


def _script(port, script, arguments):
    os.environ.update(MASTER_PORT=str(port), LOCAL_WORLD_SIZE=os.environ["WORLD_SIZE"])
    os.environ.update(TORCHELASTIC_RUN_ID="test", TORCHELASTIC_RESTART_COUNT="0", GROUP_RANK="0")
    dist.barrier()
    dist.destroy_process_group()
    warnings.filterwarnings("ignore", "`torch.distributed.*_tensor` is deprecated")  # DeepSpeed's
    script = programs.ROOT / script
    sys.argv[:] = map(str, (script, *arguments))
    sys.path.insert(0, str(script.parent))
    with contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_path(str(script), run_name="__main__")
    return output.getvalue()


def run_hollow(function, size, *args, timed=False):
    """Returns the result of rank 0 on a hollow pretend GPU. The other ranks do not exist.

    With `timed` nothing looks for races, since that would count as the host's time.
    """
    return run(_hollow, 1, pretend_gpu.library(), size, timed, function, args, timeout=600)[0]


def _hollow(library, size, timed, function, args):
    dist.destroy_process_group()
    pretend_gpu.plug_in(library, 1, hollow=True, finds_races=not timed)
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=size)
    # Only background saves use it, and it would wait for the others.
    side_group.connect_or_warn = lambda group: None
    return function(*args)


def _check_once(check, folder, kernel, variant, device):
    """Thousands of ranks would otherwise check the same kernels on the same inputs."""
    passed = Path(folder, hashlib.sha256(repr((variant, device.type)).encode()).hexdigest())
    if not passed.exists():
        check(kernel, variant, device)
        passed.touch()


def _main(rank, size, folder, transport, pretend, environment, function, args):
    global _device
    os.environ.clear()
    os.environ.update(environment, RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size))
    os.environ.update(MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME=_loopback())
    warnings.filterwarnings("error", ".*falls back to the reference")
    for category in (DeprecationWarning, FutureWarning):
        warnings.filterwarnings("error", category=category, module="shardq8")
    # torch blames these on a wrapper of its own, whoever called.
    warnings.filterwarnings("error", "`torch.distributed.* is deprecated")
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    if checked := os.environ.get("CHECKED_KERNELS"):
        selfcheck.check = functools.partial(_check_once, selfcheck.check, checked)
    torch.set_num_threads(1)
    if hasattr(os, "SCHED_BATCH"):
        # With few cores gloo's thread preempts the one whose lock it then spins on.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    torch.manual_seed(0)
    try:
        if transport == "direct":
            buckets.DIRECT_ELEMENTS = 256
        if transport == "nccl":
            _device = torch.device("cuda", rank)
            buckets.IN_PLACE_ELEMENTS = 256
        if transport == "shared":
            _device = _pose_as_a_host(rank)
        if pretend:
            pretend_gpu.plug_in(pretend, 1 if transport == "shared" else size)
        dist.init_process_group(
            {"nccl": "nccl", "shared": os.environ.get(SHARING)}.get(transport, "gloo"),
            store=dist.FileStore(f"{folder}/store", size),
            rank=rank,
            world_size=size,
            timeout=timedelta(seconds=90),
        )
        with (
            precompiled.for_cpu_kernels(),
            strict_collectives() if transport == "strict" else contextlib.nullcontext(),
        ):
            result = function(*args)
        torch.save(result, f"{folder}/{rank}.result")
    except BaseException:
        (draft := Path(folder, f"{rank}.failing")).write_text(traceback.format_exc())
        draft.rename(draft.with_suffix(".failed"))


def _pose_as_a_host(rank):
    """NCCL refuses two ranks on one GPU only if their hosts' ids are the same too."""
    os.environ.update(NCCL_HOSTID=f"rank-{rank}", LOCAL_RANK="0", GROUP_RANK=str(rank))
    # Otherwise it would look for a network card, or an NVLink, between the two.
    os.environ.update(NCCL_NET="Socket", NCCL_SOCKET_IFNAME=_loopback(), NCCL_MNNVL_ENABLE="0")
    return torch.device("cuda", 0)


def _loopback():
    return "lo" if Path("/sys/class/net/lo").exists() else "lo0"


def free_dropped_models(device):
    # Autograd's thread for the device holds the last graph until it has taken up another.
    torch.zeros((), device=device, requires_grad=True).neg().backward()
    while gc.collect():  # an engine's finalizers leave more to collect
        pass


def assert_same_on_all_ranks(tensors):
    own = [tensor.detach().cpu().flatten().view(torch.uint8) for tensor in tensors]
    everyones = [None] * dist.get_world_size()
    with torch.accelerator.device_index(_device.index):
        dist.all_gather_object(everyones, own)
    for theirs in everyones:
        assert all(map(torch.equal, own, theirs)), "the replicas differ"
