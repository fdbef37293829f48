"""Runs whole programs, as a user would."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

from tests.pretend_gpu import races

ROOT = Path(__file__).parent.parent
TORCHRUN = (sys.executable, "-m", "torch.distributed.run")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun(processes=2, *options):
    address = f"--rdzv-endpoint=127.0.0.1:{free_port()}"
    fixed = ("--rdzv-backend=c10d", "--local-addr=127.0.0.1", "--rdzv-conf=is_host=1")
    return (*TORCHRUN, f"--nproc-per-node={processes}", address, *fixed, *options)


@contextlib.contextmanager
def started(*command, cwd=ROOT, **variables):
    """Yields the process, and ends it with its children. A race on a pretend GPU fails the test."""
    with races.forbidden() as more, _started(command, cwd, variables | more) as process:
        yield process


@contextlib.contextmanager
def _started(command, cwd, variables):
    path = os.pathsep.join(map(str, (ROOT / "tests/site", ROOT)))
    environment = {**os.environ, "PYTHONPATH": path, "OMP_NUM_THREADS": "1", **variables}
    process = subprocess.Popen(
        list(map(str, command)),
        cwd=cwd,
        env=environment,
        text=True,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    )
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.stdout.close()
        process.wait()


def output_of(process, timeout=400):
    output, _ = process.communicate(timeout=timeout)
    assert process.returncode == 0, output[-6000:]
    assert "falls back to the reference" not in output
    return output


def run(*command, **options):
    with started(*command, **options) as process:
        return output_of(process)
