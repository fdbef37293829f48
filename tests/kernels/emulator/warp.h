// Runs a grid on one CPU thread, a warp at a time, with one fiber per CUDA thread.
#pragma once

#include <stdio.h>
#include <ucontext.h>

#include "cpu/threads.h"

struct Index {
  unsigned x;
};
static Index threadIdx, blockIdx;

namespace emulator {

// The driver's own error codes.
enum Status { kSuccess = 0, kIllegalInstruction = 715, kMisalignedAddress = 716 };

constexpr unsigned kLanes = 32;

struct Shuffle {
  unsigned mask, value, gap;
  int line;
};

struct Lane {
  ucontext_t context;
  bool finished;
  Shuffle shuffle;
  unsigned received;
};

static Lane lanes[kLanes];
alignas(64) static char stacks[kLanes][1 << 15];
static ucontext_t scheduler;
static Status status;
static void (*kernel)(void**);
static void** arguments;

inline Lane& this_lane() { return lanes[threadIdx.x % kLanes]; }
inline void yield() { swapcontext(&this_lane().context, &scheduler); }

inline void fail(Status cause, const char* what) {
  fprintf(stderr, "CUDA emulator: %s, in block %u, thread %u\n", what, blockIdx.x, threadIdx.x);
  status = cause;
}

// Every lane now waits at a shuffle, or has finished. A GPU would hang or return rubbish where
// this fails.
inline void exchange(unsigned first_thread) {
  for (unsigned lane = 0; lane < kLanes; ++lane) {
    if (lanes[lane].finished) continue;
    const Shuffle& ours = lanes[lane].shuffle;
    const unsigned source = lane ^ ours.gap;
    bool complete = source < kLanes && (ours.mask >> lane & ours.mask >> source & 1);
    for (unsigned other = 0; other < kLanes; ++other) {
      const Shuffle& theirs = lanes[other].shuffle;
      if (ours.mask >> other & 1)
        complete &= !lanes[other].finished && theirs.mask == ours.mask && theirs.line == ours.line;
    }
    threadIdx.x = first_thread + lane;
    if (!complete) return fail(kIllegalInstruction, "a shuffle lacks a lane");
    lanes[lane].received = lanes[source].shuffle.value;
  }
}

inline void run_thread() {
  kernel(arguments);
  this_lane().finished = true;
}

inline void run_warp(unsigned first_thread, unsigned threads) {
  for (unsigned lane = 0; lane < kLanes; ++lane) {
    ucontext_t& context = lanes[lane].context;
    getcontext(&context);
    context.uc_stack = {};
    context.uc_stack.ss_sp = stacks[lane];
    context.uc_stack.ss_size = sizeof stacks[lane];
    context.uc_link = &scheduler;
    makecontext(&context, run_thread, 0);
    lanes[lane].finished = first_thread + lane >= threads;
  }
  for (bool waiting = true; waiting && status == kSuccess;) {
    waiting = false;
    for (unsigned lane = 0; lane < kLanes; ++lane) {
      if (lanes[lane].finished) continue;
      threadIdx.x = first_thread + lane;
      swapcontext(&scheduler, &lanes[lane].context);
      if (status != kSuccess) return;
      waiting |= !lanes[lane].finished;
    }
    exchange(first_thread);
  }
}

inline Status run_grid(void (*body)(void**), unsigned blocks, unsigned threads, void** values) {
  const sq::FlushDenormals flush;  // NVRTC is given --ftz=true
  kernel = body;
  arguments = values;
  status = kSuccess;
  // Last to first: a GPU promises no order, so nothing may rely on the obvious one.
  for (unsigned block = blocks; block-- > 0 && status == kSuccess;) {
    blockIdx.x = block;
    for (unsigned first = 0; first < threads && status == kSuccess; first += kLanes)
      run_warp(first, threads);
  }
  return status;
}

}  // namespace emulator

// Called by the checks of -fsanitize=alignment. The launch fails, and the tests go on.
extern "C" void __ubsan_handle_type_mismatch_v1(void*, void*) {
  emulator::fail(emulator::kMisalignedAddress, "a misaligned access");
  emulator::yield();  // never resumed
}
