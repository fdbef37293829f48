"""What the check runs. The steps of a phase share its time limit, and may run side by side."""

import shutil
import sys
from typing import NamedTuple

from tests import programs
from tests.gpu_check.running import MEASURED, Step

_MODULE = (sys.executable, "-m")
PYTEST = (*_MODULE, "pytest", "-q", "--tb=short", "--disable-warnings", "-p", "no:cacheprovider")
PYTEST += ("-p", "tests.gpu_check.outcomes")
PROBE = Step("two ranks", (*_MODULE, "tests.gpu_check.probe"))
PROBE_SECONDS = 35
"""For each of two transports. The second is tried only if the first fails."""

ON_RANKS = {
    "the demo's model at each stage": ("integrations/lightning/test_main_job.py", "every_stage"),
    "gradients": ("parallel/zero2/test_gradients.py", ""),
    "the bits of one process": ("parallel/test_same_bits.py", ""),
    "collectives in place": ("parallel/wires/test_in_place.py", ""),
    "an overlapped step": ("parallel/overlap/test_between_steps.py", "not each_layer and not past"),
    "stage 3": ("parallel/fsdp/test_training.py", ""),
    "habits at stage 3": ("parallel/fsdp/test_habits.py", ""),
    "side streams in the model": ("parallel/test_side_branches.py", ""),
    "checkpoints": ("checkpoint/test_resharding.py", ""),
    "stepping in backward": ("parallel/zero2/test_step_in_backward.py", ""),
    "compression": ("parallel/wires/test_compress.py", ""),
    "groups of ranks": ("parallel/test_shard_size.py", ""),
    "offload": ("optim/state/test_offload.py", ""),
    "offload of everything": ("parallel/fsdp/test_offload_all.py", ""),
}
"""A file of tests, and which of those that are marked `nccl` to take."""


class Phase(NamedTuple):
    seconds: int
    """Together with the two probes these come to less than 10 minutes."""
    steps: list[Step]
    most_jobs: int = 1


def _tests(name, path, selection, *options, lacking=None):
    return Step(name, (*PYTEST, f"tests/{path}", "-k", selection, *options), lacking=lacking)


def _kernels(is_rehearsal):
    needs_real = "a pretend GPU cannot" if is_rehearsal else None
    files = sorted(programs.ROOT.glob("tests/kernels/test_contract_*.py"))
    parts = {path.stem.removeprefix("test_contract_"): f"kernels/{path.name}" for path in files}
    contract = {part: _tests(f"kernels: {part}", path, "cuda") for part, path in parts.items()}
    tool = "compute-sanitizer"
    found = shutil.which(tool) or shutil.which(f"/usr/local/cuda/bin/{tool}")
    uncached = ("env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1")  # or an overrun would stay in a block
    sanitized = (*uncached, found, "--error-exitcode=1", *contract["layouts"].command)
    return [
        Step("self-checks", (*_MODULE, "shardq8", "check")),
        Step(
            tool, sanitized, lacking=needs_real or (None if found else f"{tool} is not installed")
        ),
        *contract.values(),
        _tests("a step on a side stream", "parallel/test_side_streams.py", "", lacking=needs_real),
        _tests("graph capture", "optim/test_cuda_graphs.py", "real_graph", lacking=needs_real),
    ]


def phases(scratch, is_rehearsal):
    """A rehearsal has the same steps, at sizes that suit a pretend GPU."""

    def sized(real, small):
        return small if is_rehearsal else real

    def benchmark(name, module, *options):
        return Step(name, (*_MODULE, f"benchmarks.{module}", *options), MEASURED)

    compiling = Step("compiling", (*_MODULE, "tests.gpu_check.compiling", *sized((), ["--brief"])))
    bandwidth = benchmark(
        "a step's speed", "bandwidth", *sized((), ["--model=gpt-1m", "--steps=1"])
    )
    # torchao would spend the whole time limit compiling.
    peers = ("--peers", "bitsandbytes", "flashoptim", "--models", "lora", "resnet50", "gpt2")
    small = ("--peers", "--models=gpt-1m", "--rounds=1")
    speed = benchmark("smaller models' speed", "speed", *sized(peers, small))
    memory = benchmark("memory beside the plan", "peak_memory", *sized((), ["--width=128"]))
    offload = benchmark(
        "offload's time",
        "offload",
        "time",
        *sized(["--seconds=10"], ["--width=128", "--seconds=0"]),
    )
    tiny = ("--layers=2", "--width=128", "--tokens=8", "--steps=1")
    whole_steps = benchmark("whole steps beside DDP", "step_time", "gpu", *sized((), tiny))
    steps_per_epoch = f"--steps-per-epoch={sized(50, 1)}"
    demo = Step("demo", (sys.executable, "examples/demo.py", "--runs", scratch, steps_per_epoch))
    on_ranks = [_tests(name, *where, "-m", "nccl") for name, where in ON_RANKS.items()]
    return [
        Phase(60, [compiling]),
        Phase(80, [bandwidth, speed]),
        Phase(80, [whole_steps, offload]),
        Phase(100, _kernels(is_rehearsal), most_jobs=12),
        # NCCL's kernels spin while they wait, so ranks that share a GPU slow each other down.
        Phase(180, [memory, demo, *on_ranks], most_jobs=6),
    ]
