// What torch asks of a device besides kernels: memory, the current device, streams and events.
#pragma once

#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <chrono>

#include "memory.h"

namespace pretend {

inline DeviceIndex device_count = 0;
inline std::atomic<long> launches{0};
inline std::function<void(std::string)> on_wait;

// For measuring the host alone: large tensors get an address and no memory.
inline bool hollow = false;
constexpr size_t kMostRealBytes = 1 << 16;
constexpr uintptr_t kNowhere = 1ul << 52;

inline void wait_for(const Clock& moment, const std::string& cause) {
  if (on_wait) on_wait(cause);
  host_passes(moment, cause);
}

inline void wait_for_device(Device device, const std::string& cause) {
  wait_for(end_of(current_stream(device)), cause);
}

inline void release(void* data) {
  note_release(uintptr_t(data));
  if (uintptr_t(data) < kNowhere) free(data);
}

struct DeviceMemory : c10::Allocator {
  static constexpr size_t kAlignment = 512;  // that of torch's caching allocator
  std::atomic<uintptr_t> unbacked{kNowhere};

  c10::DataPtr allocate(size_t bytes) override {
    const size_t padded = (bytes + kAlignment - 1) / kAlignment * kAlignment;
    const Device device(kCUDA, selected_device);
    if (!bytes) return {nullptr, nullptr, release, device};
    // All ones are NaN in every float format, so a read before a write shows.
    void* data = hollow && bytes > kMostRealBytes
                     ? (void*)unbacked.fetch_add(padded)
                     : memset(aligned_alloc(kAlignment, padded), 0xFF, bytes);
    note_allocation(uintptr_t(data), bytes, selected_device);
    return {data, data, release, device};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
};

struct PinnedMemory : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    void* data = aligned_alloc(64, bytes / 64 * 64 + 64);
    note_allocation(uintptr_t(data), std::max<size_t>(bytes, 1), kPinned);
    return {data, data, release, Device(c10::kCPU)};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
};

inline DeviceMemory device_memory;
inline PinnedMemory pinned_memory;

struct Event {
  Clock moment;
  std::chrono::steady_clock::time_point time;
};

// Work runs when it is issued, so whoever asks finds that it has finished.
struct Guard : c10::impl::NoOpDeviceGuardImpl<kCUDA> {
  Device getDevice() const override { return {kCUDA, selected_device}; }
  void setDevice(Device device) const override {
    TORCH_CHECK(device.index() < device_count, "CUDA error: invalid device ordinal");
    uncheckedSetDevice(device);
  }
  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index()) selected_device = device.index();
  }
  Device exchangeDevice(Device device) const override {
    const Device before = getDevice();
    setDevice(device);
    return before;
  }
  DeviceIndex deviceCount() const noexcept override { return device_count; }

  Stream getStream(Device device) const noexcept override { return current_stream(device); }
  Stream getDefaultStream(Device device) const override { return stream_on(device, 0); }
  Stream getNewStream(Device device, int) const override { return new_stream(device); }
  // As in torch, 32 streams take turns.
  Stream getStreamFromGlobalPool(Device device, bool) const override {
    static std::atomic<c10::StreamId> pool[kMostDevices][32], turn;
    auto& id = pool[index_of(device)][turn++ % 32];
    if (!id) id = new_stream(device).id();
    return stream_on(device, id);
  }
  Stream exchangeStream(Stream stream) const noexcept override {
    const Stream before = current_stream(stream.device());
    selected_streams[before.device_index()] = stream.id();
    return before;
  }
  void recordDataPtrOnStream(const c10::DataPtr& data, const Stream& stream) const override {
    record_stream(data.get(), stream);
  }

  void record(void** event, const Stream& stream, DeviceIndex, c10::EventFlag) const override {
    if (!*event) *event = new Event;
    *static_cast<Event*>(*event) = {end_of(stream), std::chrono::steady_clock::now()};
  }
  void destroyEvent(void* event, DeviceIndex) const noexcept override {
    delete static_cast<Event*>(event);
  }
  void block(void* event, const Stream& stream) const override {
    order_after(stream, moment_of(event));
  }
  double elapsedTime(void* first, void* last, DeviceIndex) const override {
    const auto time = static_cast<Event*>(last)->time - static_cast<Event*>(first)->time;
    return std::chrono::duration<double, std::milli>(time).count();
  }
  bool queryEvent(void* event) const override { return host_passes(moment_of(event)), true; }
  bool queryStream(const Stream& stream) const override {
    return host_passes(end_of(stream)), true;
  }
  void synchronizeEvent(void* event) const override { wait_for(moment_of(event), "event"); }
  void synchronizeStream(const Stream& stream) const override {
    wait_for(end_of(stream), "stream");
  }
  void synchronizeDevice(DeviceIndex device) const override {
    wait_for(end_of_device(device < 0 ? selected_device : device), "synchronize");
  }

 private:
  static Clock moment_of(void* event) {
    return event ? static_cast<Event*>(event)->moment : Clock();
  }
};

struct Hooks : at::CUDAHooksInterface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return device_count; }
  DeviceIndex getCurrentDevice() const override { return selected_device; }
  bool isPinnedPtr(const void* data) const override { return is_pinned(data); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_memory; }
};

inline void register_device(int count) {
  device_count = count;
  c10::SetAllocator(kCUDA, &device_memory);
  c10::impl::DeviceGuardImplRegistrar(kCUDA, new Guard);
  // torch looks for its hooks once, at import. Ours have no data, so they fit in the same place.
  static_assert(sizeof(Hooks) == sizeof(at::CUDAHooksInterface));
  new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) Hooks;
}

}  // namespace pretend
