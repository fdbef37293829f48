// The order of work. It all runs at once, but each stream has a vector clock that says which work
// of the others it is sure to come after.
#pragma once

#include <c10/core/Stream.h>

#include <algorithm>
#include <atomic>
#include <deque>
#include <mutex>
#include <string>
#include <vector>

#include "log.h"

namespace pretend {

using c10::Device;
using c10::DeviceIndex;
using c10::kCUDA;
using c10::Stream;

constexpr int kMostDevices = 16;

// A device's default stream has the device's number. Any other has torch's id for it.
using Queue = long;

class Clock {
 public:
  long mark = 0;  // the number of the log's entry at which this moment was taken

  long operator[](Queue queue) const { return queue < long(times_.size()) ? times_[queue] : 0; }
  long tick(Queue queue) {
    if (queue >= long(times_.size())) times_.resize(queue + 1);
    return ++times_[queue];
  }
  void join(const Clock& other) {
    if (other.times_.size() > times_.size()) times_.resize(other.times_.size());
    for (size_t i = 0; i < other.times_.size(); ++i)
      times_[i] = std::max(times_[i], other.times_[i]);
  }

 private:
  std::vector<long> times_;
};

// The globals here and in memory.h are leaked, since tensors are still freed during exit.
inline auto& books = *new std::mutex;  // guards the clocks and the blocks
inline auto& clocks = *new std::deque<Clock>;
inline auto& host_clock = *new Clock;  // what the host has waited for
inline auto& owners = *new std::vector<DeviceIndex>;

inline thread_local DeviceIndex selected_device = 0;
inline thread_local c10::StreamId selected_streams[kMostDevices] = {};

inline DeviceIndex index_of(Device device) {
  return device.has_index() ? device.index() : selected_device;
}

inline Stream stream_on(Device device, c10::StreamId id) {
  return Stream(Stream::UNSAFE, Device(kCUDA, index_of(device)), id);
}

inline Stream current_stream(Device device) {
  return stream_on(device, selected_streams[index_of(device)]);
}

inline Stream new_stream(Device device) {
  const std::lock_guard lock(books);
  owners.push_back(index_of(device));
  return stream_on(device, kMostDevices + owners.size() - 1);
}

inline Queue queue_of(Stream stream) { return stream.id() ? stream.id() : stream.device_index(); }

inline std::string name_of(Queue queue) {
  if (queue >= kMostDevices) return "stream " + std::to_string(queue);
  return "the default stream of cuda:" + std::to_string(queue);
}

// Call it with `books` locked. New work comes after all that the host has waited for.
inline Clock& clock_of(Queue queue) {
  if (queue >= long(clocks.size())) clocks.resize(queue + 1);
  clocks[queue].join(host_clock);
  return clocks[queue];
}

inline Clock end_of(Stream stream) {
  const std::lock_guard lock(books);
  Clock end = clock_of(queue_of(stream));
  end.mark = enter({"mark", "", queue_of(stream)});
  return end;
}

inline void order_after(Stream stream, const Clock& moment) {
  const std::lock_guard lock(books);
  clock_of(queue_of(stream)).join(moment);
  enter({"wait", "", queue_of(stream), moment.mark});
}

inline void host_passes(const Clock& moment, const std::string& cause = "query") {
  const std::lock_guard lock(books);
  host_clock.join(moment);
  enter({"wait", cause, kHost, moment.mark});
}

inline Clock end_of_device(DeviceIndex device) {
  const std::lock_guard lock(books);
  Clock end = clock_of(device);
  for (size_t i = 0; i < owners.size(); ++i)
    if (owners[i] == device) end.join(clock_of(kMostDevices + i));
  end.mark = enter({"mark", "", kEveryStream});
  return end;
}

}  // namespace pretend
