// Runs a grid on one CPU thread, a warp at a time, with one fiber per CUDA thread.
#pragma once

#include <setjmp.h>
#include <stdio.h>
#include <string.h>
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

// swapcontext makes a system call, so it only starts a fiber, and longjmp does the switching.
struct Lane {
  jmp_buf beginning, position;
  bool finished;
  Shuffle shuffle;
  unsigned received;
};

static Lane lanes[kLanes];
alignas(64) static char stacks[kLanes][1 << 15];
static jmp_buf scheduler;
static Status status;
static void (*kernel)(void**);
static void** arguments;

inline Lane& this_lane() { return lanes[threadIdx.x % kLanes]; }
__attribute__((noinline)) inline void jump(jmp_buf from, jmp_buf to) {
  if (!_setjmp(from)) _longjmp(to, 1);
}
inline void yield() { jump(this_lane().position, scheduler); }

inline void fail(Status cause, const char* what) {
  fprintf(stderr, "CUDA emulator: %s, in block %u, thread %u\n", what, blockIdx.x, threadIdx.x);
  status = cause;
}

// Every lane now waits at a shuffle, or has finished. A GPU would hang or return rubbish where
// this fails.
inline void exchange(unsigned first_thread) {
  const Shuffle* checked = nullptr;
  for (unsigned lane = 0; lane < kLanes; ++lane) {
    if (lanes[lane].finished) continue;
    const Shuffle& ours = lanes[lane].shuffle;
    const unsigned source = lane ^ ours.gap;
    bool complete = source < kLanes && (ours.mask >> lane & ours.mask >> source & 1);
    const bool is_checked = checked && checked->mask == ours.mask && checked->line == ours.line;
    checked = &ours;
    for (unsigned other = 0; other < kLanes && !is_checked; ++other) {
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
  if (!_setjmp(this_lane().beginning)) _longjmp(scheduler, 1);
  kernel(arguments);
  this_lane().finished = true;
  yield();
}

__attribute__((noinline)) inline void start_fiber(unsigned lane) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {};
  context.uc_stack.ss_sp = stacks[lane];
  context.uc_stack.ss_size = sizeof stacks[lane];
  makecontext(&context, run_thread, 0);
  threadIdx.x = lane;
  if (!_setjmp(scheduler)) setcontext(&context);
}

inline void run_warp(unsigned first_thread, unsigned threads) {
  for (unsigned lane = 0; lane < kLanes; ++lane) {
    memcpy(lanes[lane].position, lanes[lane].beginning, sizeof(jmp_buf));
    lanes[lane].finished = first_thread + lane >= threads;
  }
  for (bool waiting = true; waiting && status == kSuccess;) {
    waiting = false;
    for (unsigned lane = 0; lane < kLanes; ++lane) {
      if (lanes[lane].finished) continue;
      threadIdx.x = first_thread + lane;
      jump(scheduler, lanes[lane].position);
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
  for (unsigned lane = 0; lane < kLanes; ++lane) start_fiber(lane);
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
