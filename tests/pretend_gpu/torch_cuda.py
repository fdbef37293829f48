"""The parts of torch.cuda that a CPU build leaves out."""

import types

import torch
import torch.cuda.nccl
import torch.distributed as dist

MEMORY = 80 << 30


class Stream(torch.Stream):
    def __new__(cls, device=None, priority=0, stream_id=None):
        if stream_id is None:
            return super().__new__(cls, torch.device("cuda", _index(device)))
        return super().__new__(cls, stream_id=stream_id, device_index=_index(device), device_type=1)

    @property
    def cuda_stream(self):
        return self.stream_id


class Event(torch.Event):
    def __new__(cls, enable_timing=False, *_, **__):
        return torch.Event("cuda", enable_timing=enable_timing)  # it times no subclass


def _index(device):
    index = device if isinstance(device, int | None) else torch.device(device).index
    return torch.cuda.current_device() if index is None else index


def _constant(value):
    """A new function each time: torch.compile tells torch.cuda's apart by identity."""
    return lambda *_, **__: value


def install(module, devices, take_memory, since_reset):
    def current_stream(device=None):
        return Stream(device, stream_id=module.current_stream(_index(device)))

    def set_stream(stream):
        module.exchange_device(stream.device_index)
        module.set_stream(stream.device_index, stream.stream_id)

    def max_memory_allocated(device=None):
        take_memory()
        return since_reset.peak_bytes[_index(device)]

    def reset_peak_memory_stats(device=None):
        take_memory()
        since_reset.peak_bytes[_index(device)] = 0

    card = types.SimpleNamespace(major=9, minor=0, name="pretend GPU", total_memory=MEMORY)
    unneeded = ("_lazy_init", "_lazy_call", "init", "empty_cache")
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
        synchronize=lambda device=None: module.synchronize(_index(device)),
        Stream=Stream,
        Event=Event,
        current_stream=current_stream,
        default_stream=lambda device=None: Stream(device, stream_id=0),
        set_stream=set_stream,
        memory_allocated=lambda device=None: take_memory()[_index(device)],
        max_memory_allocated=max_memory_allocated,
        reset_peak_memory_stats=reset_peak_memory_stats,
    )
    torch.cuda.random.get_rng_state = torch.cuda.get_rng_state
    torch.cuda.random.set_rng_state = torch.cuda.set_rng_state
    torch.cuda.nccl.version = _constant((2, 0, 0))
    dist.Logger.set_runtime_stats_and_log = _constant(None)  # DDP has no timer for this device
    torch._C._set_storage_data_ptr_access_error_msg = module.forbid_storage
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
