"""The pretend GPU catches what it claims to."""

import pytest
import torch
import torch.distributed as dist

from tests import pretend_gpu, ranks
from tests.kernels import native

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the GPUs here are real")


def _devices():
    first, second, host = (torch.ones(3, device=name) for name in ("cuda:0", "cuda:1", "cpu"))
    for mix in (
        lambda: first + second,
        lambda: first * host,
        lambda: host.add_(first),
        lambda: torch.cat([first, host]),
        lambda: first.where(host > 0, first),
        lambda: host[first.long()],
        lambda: torch._foreach_add_([first], [second]),
        lambda: torch.randn(3, device="cuda", generator=torch.Generator()),
    ):
        with pytest.raises(RuntimeError, match="same device|generator"):
            mix()
    with pytest.raises(TypeError, match="cuda:0"):
        first.numpy()
    assert (second * torch.tensor(2.0)).device == second.device
    assert torch.empty(2, device="cuda").isnan().all()

    pinned = host.pin_memory()
    for waits, work in [
        (False, lambda: (first * 2).sum().clone()),
        (False, lambda: pinned.to("cuda", non_blocking=True)),
        (False, lambda: pinned.copy_(first, non_blocking=True)),
        (False, lambda: first.to("cuda:1")),
        (True, lambda: host.to("cuda", non_blocking=True)),
        (True, pinned.cuda),
        (True, first.tolist),
        (True, first[0].item),
        (True, first.nonzero),
        (True, lambda: first[first > 0]),
        (True, lambda: first[[0, 2]]),
        (True, lambda: first.new_tensor([1.0])),
        (True, torch.cuda.synchronize),
        (True, lambda: torch.cuda.current_stream().record_event().synchronize()),
    ]:
        with pretend_gpu.watch() as seen:
            work()
        assert bool(seen.waits) == waits, (work, seen.waits)


def test_devices_do_not_mix_and_waits_are_counted():
    ranks.run(_devices, 2, transport="nccl")


def _collectives():
    rank, own = dist.get_rank(), torch.ones(4, 4, device=ranks.device())
    with pytest.raises(RuntimeError, match="Duplicate GPU"):
        dist.all_gather_object([None, None], rank, dist.new_group())
    dist.all_reduce(total := own * (rank + 1))
    assert total.unique().tolist() == [3]
    for message, misuse in {
        "No backend type associated with device type cpu": lambda: dist.all_reduce(own.cpu()),
        "contiguous": lambda: dist.all_reduce(own[:, :2]),
        "Short": lambda: dist.broadcast(own.short(), 0),
        "would make another": lambda: dist.all_reduce(own.to(f"cuda:{1 - rank}")),
        "different calls": lambda: dist.all_reduce(own[: 1 + rank]),
        "does not support send": lambda: dist.send(own, 1 - rank),
    }.items():
        with pytest.raises((RuntimeError, TypeError, ValueError), match=message):
            misuse()


def test_nccls_restrictions_hold():
    ranks.run(_collectives, 2, transport="nccl")


@pytest.mark.parametrize(
    ("version", "outcome"),
    [(f"{pretend_gpu.CI_TORCH}+cpu", native.BuildError), ("9.0.0", pytest.skip.Exception)],
)
def test_a_failed_build_skips_except_on_the_torch_of_ci(monkeypatch, version, outcome):
    def fail(*_, **__):
        raise native.BuildError("no member named allreduce")

    pretend_gpu.library()  # it skips where there is nothing to build
    monkeypatch.setattr(native, "build", fail)
    monkeypatch.setattr(torch, "__version__", version)
    with pytest.raises((native.BuildError, pytest.skip.Exception), match="allreduce") as caught:
        pretend_gpu.library.__wrapped__()
    assert caught.type is outcome
