// A test double of libcuda.so.1. It records every call, and keeps the rules about contexts.
//
// It is compiled against NVIDIA's header, so its symbols and signatures are the real ones. A
// module's image is the path of a library built from module.cpp.
#include <dlfcn.h>
#include <stdint.h>

#include <mutex>
#include <string>
#include <utility>
#include <vector>

#pragma GCC visibility push(default)
#include <cuda.h>
#pragma GCC visibility pop

struct CUctx_st {
  int device;
};
struct CUmod_st {
  void* library;
  CUcontext context;
};
struct CUfunc_st {
  CUresult (*launch)(unsigned blocks, unsigned threads, void** arguments);
  void** (*copy_arguments)(void** arguments);
  CUcontext context;
};

namespace {

// As in a CUDA graph, a captured launch does not run, and owns a copy of its arguments.
struct Node {
  CUfunction function;
  unsigned blocks, threads;
  void** arguments;
};
std::vector<Node> graph;
bool capturing;
bool hollow;  // nothing is loaded or run, for measuring the host alone

constexpr int kDevices = 4;
CUctx_st primary[kDevices] = {{0}, {1}, {2}, {3}};
thread_local std::vector<CUcontext> stack;
bool initialized;
std::mutex launching, recording;
std::string calls;

CUcontext current() { return stack.empty() ? nullptr : stack.back(); }

// One line per call: its name, the current context's device, and the stream.
void record(const std::string& name, void* stream = nullptr) {
  const std::lock_guard lock(recording);
  calls += name + " " + std::to_string(current() ? current()->device : -1) + " " +
           std::to_string(uintptr_t(stream)) + "\n";
}

}  // namespace

CUresult cuGetErrorName(CUresult status, const char** name) {
#define NAME(error) \
  if (status == error) return *name = #error, CUDA_SUCCESS
  NAME(CUDA_ERROR_INVALID_VALUE);
  NAME(CUDA_ERROR_INVALID_DEVICE);
  NAME(CUDA_ERROR_ILLEGAL_INSTRUCTION);
  NAME(CUDA_ERROR_MISALIGNED_ADDRESS);
  *name = nullptr;
  return CUDA_ERROR_INVALID_VALUE;
}

CUresult cuInit(unsigned) {
  record(__func__);
  initialized = true;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  record(__func__);
  if (!initialized) return CUDA_ERROR_NOT_INITIALIZED;
  *device = ordinal;
  return 0 <= ordinal && ordinal < kDevices ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  record(__func__);
  if (device < 0 || device >= kDevices) return CUDA_ERROR_INVALID_DEVICE;
  *context = &primary[device];
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  record(__func__);
  if (!context) return CUDA_ERROR_INVALID_CONTEXT;
  stack.push_back(context);
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  record(__func__);
  if (!current()) return CUDA_ERROR_INVALID_CONTEXT;
  if (context) *context = current();
  stack.pop_back();
  return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  record(__func__);
  if (!current()) return CUDA_ERROR_INVALID_CONTEXT;
  void* library = dlopen(static_cast<const char*>(image), RTLD_NOW | RTLD_LOCAL);
  if (!library && !hollow) return CUDA_ERROR_INVALID_IMAGE;
  *module = new CUmod_st{library, current()};
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  record(__func__);
  void* launch = dlsym(module->library, ("launch_" + std::string(name)).c_str());
  if (!launch && !hollow) return CUDA_ERROR_NOT_FOUND;
  void* copy = dlsym(module->library, ("copy_" + std::string(name)).c_str());
  *function =
      new CUfunc_st{reinterpret_cast<decltype(CUfunc_st::launch)>(launch),
                    reinterpret_cast<decltype(CUfunc_st::copy_arguments)>(copy), module->context};
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned blocks, unsigned blocks_y, unsigned blocks_z,
                        unsigned threads, unsigned threads_y, unsigned threads_z,
                        unsigned shared_bytes, CUstream stream, void** arguments, void** extra) {
  record(__func__, stream);
  if (!current()) return CUDA_ERROR_INVALID_CONTEXT;
  if (current() != function->context) return CUDA_ERROR_INVALID_HANDLE;
  if (!blocks || !threads || threads > 1024 || !arguments || extra) return CUDA_ERROR_INVALID_VALUE;
  if (blocks_y * blocks_z * threads_y * threads_z != 1 || shared_bytes)
    return CUDA_ERROR_NOT_SUPPORTED;
  if (hollow) return CUDA_SUCCESS;
  const std::lock_guard lock(launching);  // a module has one set of fibers
  if (!capturing) return function->launch(blocks, threads, arguments);
  graph.push_back({function, blocks, threads, function->copy_arguments(arguments)});
  return CUDA_SUCCESS;
}

#pragma GCC visibility push(default)

extern "C" void double_hollow() { hollow = true; }

// Returns the record, and starts a new one.
extern "C" const char* double_take_calls() {
  static std::string taken;
  const std::lock_guard lock(recording);
  taken = std::exchange(calls, {});
  return taken.c_str();
}

extern "C" void double_capture(bool on) {
  if ((capturing = on)) graph.clear();
}

extern "C" int double_replay() {
  for (const Node& node : graph)
    if (int status = node.function->launch(node.blocks, node.threads, node.arguments))
      return status;
  return CUDA_SUCCESS;
}

#pragma GCC visibility pop
