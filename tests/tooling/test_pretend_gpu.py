"""The pretend GPU catches what it claims to."""

from datetime import timedelta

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
    }.items():
        with pytest.raises((RuntimeError, TypeError, ValueError), match=message):
            misuse()


def test_nccls_restrictions_hold():
    ranks.run(_collectives, 2, transport="nccl")


def _communicators():
    rank, own = dist.get_rank(), torch.ones(4, device=ranks.device())
    group = dist.new_group(timeout=timedelta(seconds=70))
    world, made = pretend_gpu.communicators()
    assert (world.timeout.seconds, made.timeout.seconds, made.connections) == (90, 70, [])
    assert group._get_backend(own.device).options._timeout == made.timeout

    def opened(call):
        with pretend_gpu.watch() as seen:
            call()
        assert seen.launch_order == [made.number]
        return [each.link for each in seen.connections]

    def gather():
        dist.gather(own, None if rank else [own.clone(), own.clone()], group=group)

    assert opened(lambda: dist.all_reduce(own, group=group)) == [None]
    assert opened(lambda: dist.broadcast(own, 0, group)) == []
    assert opened(gather) == [("to", 0) if rank else ("from", 1)]
    assert opened(gather) == []
    own.fill_(rank + 5)
    one_way = dist.recv if rank else dist.send
    assert opened(lambda: one_way(own, 1 - rank, group)) == [("from", 0) if rank else ("to", 1)]
    assert own.tolist() == [5] * 4
    assert group._get_sequence_number_for_group() == 4, "sends are counted apart"
    with pretend_gpu.watch() as seen:
        dist.all_to_all_single(own.clone(), own)
    assert [each.link for each in seen.connections] == [None, ("to", 1 - rank), ("from", 1 - rank)]


def test_communicators_show_their_time_outs_counts_and_connections():
    ranks.run(_communicators, 2, transport="nccl")


def _memory():
    def allocate(size, device="cuda:0", **options):
        return torch.empty(size, dtype=torch.uint8, device=device, **options)

    kept = allocate(1)
    with pretend_gpu.watch() as outer:
        allocate(1 << 20)
        with pretend_gpu.watch() as inner:
            storage = allocate(513).untyped_storage()
            storage.resize_(0)
            assert torch.cuda.memory_allocated(0) == 512
            storage.resize_(1 << 17)
            pinned = allocate(3000, "cpu", pin_memory=True), allocate(64, "cpu", pin_memory=True)
    assert (outer.peak_bytes, inner.peak_bytes) == ({0: 512 + (1 << 20)}, {0: 512 + (1 << 17)})
    assert outer.peak_pinned_bytes == pretend_gpu.pinned_bytes() == 4096 + 64
    del kept, storage, pinned
    assert torch.cuda.max_memory_allocated(0) == outer.peak_bytes[0]
    torch.cuda.reset_peak_memory_stats(0)
    assert torch.cuda.max_memory_allocated(0) == pretend_gpu.pinned_bytes() == 0
    if torch.cuda.device_count() > 1:
        with pretend_gpu.watch() as seen:
            allocate(600, "cuda:1")
        assert seen.peak_bytes == {1: 1024}


def test_memory_is_counted_as_torch_counts_it():
    ranks.run(_memory, 2, transport="nccl")
    ranks.run_hollow(_memory, 8)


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
