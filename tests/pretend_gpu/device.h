// What torch asks of a device besides kernels: memory, the current device, streams and events.
#pragma once

#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <atomic>
#include <map>
#include <mutex>

namespace pretend {

using c10::Device;
using c10::DeviceIndex;
using c10::kCUDA;
using c10::Stream;

inline DeviceIndex device_count = 0;
inline thread_local DeviceIndex selected_device = 0;
inline std::atomic<long> launches{0};
inline std::function<void(std::string)> on_wait;

// For measuring the host alone: large tensors get an address and no memory.
inline bool hollow = false;
constexpr size_t kMostRealBytes = 1 << 16;
constexpr uintptr_t kNowhere = 1ul << 52;

inline void wait_for_device(const std::string& cause) {
  if (on_wait) on_wait(cause);
}

struct DeviceMemory : c10::Allocator {
  static constexpr size_t kAlignment = 512;  // that of torch's caching allocator
  std::atomic<uintptr_t> unbacked{kNowhere};

  c10::DataPtr allocate(size_t bytes) override {
    const size_t padded = (bytes + kAlignment - 1) / kAlignment * kAlignment;
    const Device device(kCUDA, selected_device);
    if (hollow && bytes > kMostRealBytes) return {(void*)unbacked.fetch_add(padded), device};
    // All ones are NaN in every float format, so a read before a write shows.
    void* data = bytes ? memset(aligned_alloc(kAlignment, padded), 0xFF, bytes) : nullptr;
    return {data, data, free, device};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
};

struct PinnedMemory : c10::Allocator {
  static inline std::mutex lock;
  static inline auto& sizes = *new std::map<const char*, size_t>;

  c10::DataPtr allocate(size_t bytes) override {
    char* data = static_cast<char*>(aligned_alloc(64, bytes / 64 * 64 + 64));
    const std::lock_guard guard(lock);
    sizes[data] = bytes;
    return {data, data, release, Device(c10::kCPU)};
  }
  static void release(void* data) {
    const std::lock_guard guard(lock);
    sizes.erase(static_cast<char*>(data));
    free(data);
  }
  static bool holds(const void* data) {
    const std::lock_guard guard(lock);
    auto block = sizes.upper_bound(static_cast<const char*>(data));
    if (block == sizes.begin()) return false;
    --block;
    return data <= block->first + block->second;
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
};

inline DeviceMemory device_memory;
inline PinnedMemory pinned_memory;

// Work runs when it is issued, so every stream is one and the same, and every event has passed.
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

  Stream getStream(Device device) const noexcept override {
    return Stream(Stream::DEFAULT, device.has_index() ? device : getDevice());
  }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream getNewStream(Device device, int) const override { return getStream(device); }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const noexcept override { return stream; }

  void record(void**, const Stream&, DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  bool queryStream(const Stream&) const override { return true; }
  void synchronizeEvent(void*) const override { wait_for_device("event"); }
  void synchronizeStream(const Stream&) const override { wait_for_device("stream"); }
  void synchronizeDevice(DeviceIndex) const override { wait_for_device("synchronize"); }
};

struct Hooks : at::CUDAHooksInterface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return device_count; }
  DeviceIndex getCurrentDevice() const override { return selected_device; }
  bool isPinnedPtr(const void* data) const override { return PinnedMemory::holds(data); }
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
