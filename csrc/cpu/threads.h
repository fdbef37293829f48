// Running one function on several threads, with denormals flushed to zero.
#pragma once

#include <pthread.h>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace sq {

// Moments decay through the denormal range, where some processors are a hundred times slower.
class FlushDenormals {
 public:
  explicit FlushDenormals(bool flush = true) : saved_(get()) {
    set(flush ? saved_ | kFlush : saved_ & ~kFlush);
  }
  ~FlushDenormals() { set(saved_); }

 private:
#if defined(__x86_64__)
  static constexpr unsigned long kFlush = 0x8040;
  static unsigned long get() { return _mm_getcsr(); }
  static void set(unsigned long mode) { _mm_setcsr(unsigned(mode)); }
#elif defined(__aarch64__)
  static constexpr unsigned long kFlush = 1ul << 24;
  static unsigned long get() {
    unsigned long mode;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void set(unsigned long mode) { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#else
  static constexpr unsigned long kFlush = 0;
  static unsigned long get() { return 0; }
  static void set(unsigned long) {}
#endif
  unsigned long saved_;
};

// GOMP_parallel, from the OpenMP runtime that torch has loaded. Borrowing torch's threads keeps
// them from spinning on the cores that we need, and the compiler needs no OpenMP support.
using ThreadPool = void (*)(void (*work)(void*), void* job, unsigned threads, unsigned flags);

// `kWork` must finish the job however many threads turn up.
template <void (*kWork)(void*)>
void run_on_threads(void* job, int threads, ThreadPool pool) {
  if (threads <= 1) return kWork(job);
  if (pool) return pool(kWork, job, threads, 0);

  constexpr int kMostHelpers = 255;
  pthread_t helpers[kMostHelpers];
  const auto entry = [](void* job) -> void* { return kWork(job), nullptr; };
  int started = 0;
  while (started < threads - 1 && started < kMostHelpers &&
         pthread_create(&helpers[started], nullptr, entry, job) == 0)
    ++started;
  kWork(job);
  while (started) pthread_join(helpers[--started], nullptr);
}

}  // namespace sq
