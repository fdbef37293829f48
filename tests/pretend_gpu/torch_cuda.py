"""The parts of torch.cuda that a CPU build leaves out."""

import types

import torch
import torch.cuda.nccl
import torch.distributed as dist

MEMORY = 80 << 30


class Stream(torch.Stream):
    cuda_stream = 0

    def __new__(cls, device=None, priority=0):
        return super().__new__(cls, torch.device("cuda", _index(device)))


class Event(torch.Event):
    def __new__(cls, *_, **__):
        return super().__new__(cls, "cuda")


def _index(device):
    index = device if isinstance(device, int | None) else torch.device(device).index
    return torch.cuda.current_device() if index is None else index


def _constant(value):
    """A new function each time: torch.compile tells torch.cuda's apart by identity."""
    return lambda *_, **__: value


def install(module, devices):
    card = types.SimpleNamespace(major=9, minor=0, name="pretend GPU", total_memory=MEMORY)
    unneeded = ("_lazy_init", "_lazy_call", "init", "empty_cache", "set_stream")
    # Random numbers come from the CPU's generator.
    unneeded += ("manual_seed", "manual_seed_all", "set_rng_state", "set_rng_state_all")
    vars(torch.cuda).update(
        {name: _constant(None) for name in unneeded},
        is_available=_constant(True),
        is_initialized=_constant(True),
        is_bf16_supported=_constant(True),
        is_current_stream_capturing=_constant(False),
        device_count=_constant(devices),
        get_device_properties=_constant(card),
        get_device_name=_constant(card.name),
        get_device_capability=_constant((card.major, card.minor)),
        get_rng_state=lambda *_: torch.get_rng_state(),
        get_rng_state_all=list,
        current_device=lambda: module.exchange_device(-1),
        set_device=lambda device: module.exchange_device(_index(device)),
        _exchange_device=module.exchange_device,
        _maybe_exchange_device=lambda index: module.exchange_device(index),
        synchronize=lambda device=None: Stream(device).synchronize(),
        Stream=Stream,
        Event=Event,
        current_stream=lambda device=None: Stream(device),
        default_stream=lambda device=None: Stream(device),
    )
    torch.cuda.nccl.version = _constant((2, 0, 0))
    dist.Logger.set_runtime_stats_and_log = _constant(None)  # DDP has no timer for this device
    _complete_storage(module)


def _complete_storage(module):
    storage = torch.UntypedStorage
    create, resize = storage.__new__, storage.resize_

    def new(cls, *size, **options):
        device = torch.device(options.get("device") or "cpu")
        if device.type != "cuda":
            return create(cls, *size, **options)
        return torch.empty(size or 0, dtype=torch.uint8, device=device).untyped_storage()

    def resize_(self, size):
        (module.resize_storage if self.is_cuda else resize)(self, size)
        return self

    storage.__new__, storage.resize_ = new, resize_
