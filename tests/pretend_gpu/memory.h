// The books on device and pinned memory: how much is in use, and who touched which bytes when.
//
// Two accesses race if they share a byte, one writes, and nothing orders them.
#pragma once

#include <bit>
#include <functional>
#include <map>
#include <optional>
#include <set>

#include "streams.h"

namespace pretend {

inline bool finds_races = true;
inline auto& on_race = *new std::function<void(std::string)>;

// Runs of `width` bytes. A dense tensor is one run.
struct Bytes {
  uintptr_t begin;
  size_t width;
  std::vector<std::pair<size_t, size_t>> repeats;  // a count and a stride, innermost first

  bool operator==(const Bytes&) const = default;
  uintptr_t end() const {
    uintptr_t end = begin + width;
    for (const auto& [count, stride] : repeats) end += (count - 1) * stride;
    return end;
  }
  size_t size() const {
    size_t size = width;
    for (const auto& [count, stride] : repeats) size *= count;
    return size;
  }
  bool covers(const Bytes& other) const {
    return repeats.empty() ? begin <= other.begin && other.end() <= end() : *this == other;
  }
  bool overlaps(const Bytes& other) const {
    if (end() <= other.begin || other.end() <= begin) return false;
    if (repeats.empty()) return other.repeats.empty() || other.overlaps(*this);
    Bytes inner = *this;
    inner.repeats.pop_back();
    for (size_t i = 0; i < repeats.back().first; ++i, inner.begin += repeats.back().second)
      if (inner.overlaps(other)) return true;
    return false;
  }
};

struct Access {
  Bytes bytes;
  bool writes;
  std::string by;
  Queue queue = 0;
  long time = 0;
  bool was_freed = false;  // it was made to an earlier tensor, whose memory this one may have

  bool precedes(const Clock& moment) const { return time <= moment[queue]; }
  std::string described() const {
    return by + (writes ? " writes" : " reads") + (was_freed ? " freed memory" : "") + " on " +
           name_of(queue);
  }
};

constexpr int kPinned = kMostDevices;  // its place among the devices' counts

struct Block {
  size_t bytes;
  int place;
  Queue home;                // the stream that it was allocated on
  std::set<Queue> recorded;  // by record_stream
  std::vector<Access> accesses;

  // torch's allocators round a device's blocks to 512 bytes, and pinned ones to a power of two.
  size_t rounded() const { return place == kPinned ? std::bit_ceil(bytes) : (bytes + 511) & ~511; }
};

inline auto& blocks = *new std::map<uintptr_t, Block>;
inline auto& in_use = *new std::vector<size_t>(kPinned + 1);
inline auto& peaks = *new std::vector<size_t>(kPinned + 1);
// For each stream's pool of freed memory, the last access to it that each stream made.
inline auto& pools = *new std::map<Queue, std::map<Queue, Access>>;

// Call it with `books` locked.
inline Block* block_at(uintptr_t address) {
  auto found = blocks.upper_bound(address);
  if (found == blocks.begin()) return nullptr;
  --found;
  return address < found->first + found->second.bytes ? &found->second : nullptr;
}

inline bool is_pinned(const void* data) {
  const std::lock_guard lock(books);
  const Block* block = block_at(uintptr_t(data));
  return block && block->place == kPinned;
}

// Declare it before the lock. Reporting needs the GIL, whose holder may be waiting for `books`.
struct Races : std::vector<std::string> {
  ~Races() {
    for (const std::string& race : *this) on_race(race);
  }
};

// torch's allocator splits and joins a stream's freed blocks, so a new one may be any of them.
inline void note_allocation(uintptr_t address, size_t bytes, int place) {
  const Queue home = queue_of(current_stream(kCUDA));
  const std::lock_guard lock(books);
  Block& block = blocks[address] = {bytes, place, home};
  peaks[place] = std::max(peaks[place], in_use[place] += block.rounded());
  if (place == kPinned) return;
  for (const auto& [queue, access] : pools[home]) {
    if (access.precedes(host_clock) || (queue != home && access.precedes(clock_of(home)))) continue;
    block.accesses.push_back(access);
    block.accesses.back().bytes = {address, bytes};
  }
}

inline void note_release(uintptr_t address) {
  Races races;
  const std::lock_guard lock(books);
  Block block = std::move(blocks.extract(address).mapped());
  in_use[block.place] -= block.rounded();
  Clock awaited = host_clock;
  for (const Queue queue : block.recorded)
    if (block.place == kPinned || queue != block.home) awaited.join(clock_of(queue));
  for (Access& access : block.accesses) {
    if (access.precedes(awaited)) continue;
    if (block.place == kPinned) {
      races.push_back("pinned memory is freed while " + access.described());
    } else if (Access& last = pools[block.home][access.queue]; last.time < access.time) {
      access.was_freed = true;
      last = std::move(access);
    }
  }
}

inline void record_stream(const void* data, Stream stream) {
  const std::lock_guard lock(books);
  if (Block* block = block_at(uintptr_t(data))) block->recorded.insert(queue_of(stream));
}

// An access by work on `stream`, or without one by the host.
inline void touch(Access access, std::optional<Stream> stream) {
  if (!finds_races || !access.bytes.width) return;
  Races races;
  const std::lock_guard lock(books);
  Block* block = block_at(access.bytes.begin);
  if (stream) access.queue = queue_of(*stream);
  if (!block) {
    if (stream) races.push_back(access.described() + ", in memory that is freed or pageable");
    return;
  }
  Clock& now = stream ? clock_of(access.queue) : host_clock;
  std::erase_if(block->accesses, [&](const Access& old) {
    if (old.precedes(now))
      return old.precedes(host_clock) ||
             (access.writes >= old.writes && access.bytes.covers(old.bytes));
    if (!(access.writes || old.writes) || !access.bytes.overlaps(old.bytes)) return false;
    const std::string on_host = access.by + (access.writes ? " writes" : " reads") + " on the host";
    races.push_back((stream ? access.described() : on_host) + " while " + old.described());
    return true;  // once is enough
  });
  if (!stream) return;
  access.time = now.tick(access.queue);
  block->accesses.push_back(std::move(access));
}

}  // namespace pretend
