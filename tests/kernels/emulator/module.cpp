// The unmodified CUDA source, with an entry point per kernel for the driver double to call.
#include <utility>

#include "builtins.h"
#include "cuda/kernel.cu"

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

}  // namespace

#define EXPORT_KERNEL(name)                                                \
  extern "C" __attribute__((visibility("default"))) int launch_##name(     \
      unsigned blocks, unsigned threads, void** arguments) {               \
    const auto body = [](void** arguments) { call(sq::name, arguments); }; \
    return emulator::run_grid(body, blocks, threads, arguments);           \
  }

EXPORT_KERNEL(shardq8_prepare)
EXPORT_KERNEL(shardq8_step)
