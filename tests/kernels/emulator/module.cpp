// The unmodified CUDA source, with an entry point per kernel for the driver double to call.
#include <utility>

#include "builtins.h"

#ifdef SQ_RULE
#include "cuda/kernel.cu"
#elif defined(SQ_ROWS)
#include "cuda/packets.cu"
#else
#include "cuda/quantize.cu"
#endif

namespace {

// As in the driver, the kernel's signature says how to read the arguments.
template <class... Parameters, size_t... kIndex>
void unpack(void (*kernel)(Parameters...), void** arguments, std::index_sequence<kIndex...>) {
  kernel(*static_cast<Parameters*>(arguments[kIndex])...);
}

template <class... Parameters>
void call(void (*kernel)(Parameters...), void** arguments) {
  unpack(kernel, arguments, std::index_sequence_for<Parameters...>{});
}

template <class... Parameters>
void** copy(void (*)(Parameters...), void** arguments) {
  return new void*[sizeof...(Parameters)]{
      new Parameters(*static_cast<Parameters*>(*arguments++))...};
}

}  // namespace

#define EXPORT_KERNEL(name)                                                                \
  extern "C" __attribute__((visibility("default"))) int launch_##name(                     \
      unsigned blocks, unsigned threads, void** arguments) {                               \
    const auto body = [](void** arguments) { call(sq::name, arguments); };                 \
    return emulator::run_grid(body, blocks, threads, arguments);                           \
  }                                                                                        \
  extern "C" __attribute__((visibility("default"))) void** copy_##name(void** arguments) { \
    return copy(sq::name, arguments);                                                      \
  }

#ifdef SQ_RULE
EXPORT_KERNEL(shardq8_prepare)
EXPORT_KERNEL(shardq8_measure)
EXPORT_KERNEL(shardq8_step)
EXPORT_KERNEL(shardq8_deliver)
#elif defined(SQ_ROWS)
EXPORT_KERNEL(shardq8_packets)
#else
EXPORT_KERNEL(shardq8_quantize)
#endif
