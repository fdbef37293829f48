// A record of the work that was issued, and of what waits for what. timeline.py gives it times.
#pragma once

#include <atomic>
#include <mutex>
#include <string>
#include <vector>

namespace pretend {

// These stand in an entry's place of a stream.
constexpr long kHost = -1, kEveryStream = -2;

// log.py says what the fields mean.
struct Entry {
  std::string kind, name;
  long queue = kHost, detail = 0;
  size_t bytes = 0, uploaded = 0, downloaded = 0;
  double seconds = 0;
  long thread = 0, number = 0;
};

inline std::atomic<bool> keeps_log{false};
inline auto& log_lock = *new std::mutex;
inline auto& entries = *new std::vector<Entry>;
inline thread_local long host_thread = 0;  // autograd's threads take turns with the main one

// Returns the entry's number, or 0 if no log is kept.
inline long enter(Entry entry) {
  static long count = 0;
  if (!keeps_log) return 0;
  const std::lock_guard lock(log_lock);
  entry.thread = host_thread;
  entry.number = ++count;
  entries.push_back(std::move(entry));
  return count;
}

}  // namespace pretend
