// A test double of libcuda.so.1. It records every call, and keeps the rules about contexts.
//
// A module's image is the path of a library built from module.cpp.
#include <dlfcn.h>
#include <stdint.h>

#include <array>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

namespace {

enum Status {
  kSuccess = 0,
  kInvalidValue = 1,
  kNotInitialized = 3,
  kInvalidDevice = 101,
  kInvalidImage = 200,
  kInvalidContext = 201,
  kInvalidHandle = 400,
  kNotFound = 500,
  kNotSupported = 801,
};

struct Context {
  int device;
};
struct Module {
  void* library;
  Context* context;
};
struct Function {
  int (*launch)(unsigned blocks, unsigned threads, void** arguments);
  void** (*copy_arguments)(void** arguments);
  Context* context;
};
// As in a CUDA graph, a captured launch does not run, and owns a copy of its arguments.
struct Node {
  Function* function;
  unsigned blocks, threads;
  void** arguments;
};
std::vector<Node> graph;
bool capturing;

constexpr int kDevices = 4;
Context primary[kDevices] = {{0}, {1}, {2}, {3}};
thread_local std::vector<Context*> stack;
bool initialized;
std::mutex launching, recording;
std::string calls;

Context* current() { return stack.empty() ? nullptr : stack.back(); }

// One line per call: its name, the current context's device, and the stream.
void record(const std::string& name, void* stream = nullptr) {
  const std::lock_guard lock(recording);
  calls += name + " " + std::to_string(current() ? current()->device : -1) + " " +
           std::to_string(uintptr_t(stream)) + "\n";
}

int cuInit(unsigned) {
  record(__func__);
  initialized = true;
  return kSuccess;
}

int cuDeviceGet(int* device, int ordinal) {
  record(__func__);
  if (!initialized) return kNotInitialized;
  *device = ordinal;
  return 0 <= ordinal && ordinal < kDevices ? kSuccess : kInvalidDevice;
}

int cuDevicePrimaryCtxRetain(Context** context, int device) {
  record(__func__);
  if (device < 0 || device >= kDevices) return kInvalidDevice;
  *context = &primary[device];
  return kSuccess;
}

int cuCtxPushCurrent(Context* context) {
  record(__func__);
  if (!context) return kInvalidContext;
  stack.push_back(context);
  return kSuccess;
}

int cuCtxPopCurrent(Context** context) {
  record(__func__);
  if (!current()) return kInvalidContext;
  if (context) *context = current();
  stack.pop_back();
  return kSuccess;
}

int cuModuleLoadData(Module** module, const char* image) {
  record(__func__);
  if (!current()) return kInvalidContext;
  void* library = dlopen(image, RTLD_NOW | RTLD_LOCAL);
  if (!library) return kInvalidImage;
  *module = new Module{library, current()};
  return kSuccess;
}

int cuModuleGetFunction(Function** function, Module* module, const char* name) {
  record(__func__);
  void* launch = dlsym(module->library, ("launch_" + std::string(name)).c_str());
  if (!launch) return kNotFound;
  void* copy = dlsym(module->library, ("copy_" + std::string(name)).c_str());
  *function =
      new Function{reinterpret_cast<decltype(Function::launch)>(launch),
                   reinterpret_cast<decltype(Function::copy_arguments)>(copy), module->context};
  return kSuccess;
}

int cuLaunchKernel(Function* function, unsigned blocks, unsigned blocks_y, unsigned blocks_z,
                   unsigned threads, unsigned threads_y, unsigned threads_z, unsigned shared_bytes,
                   void* stream, void** arguments, void** extra) {
  record(__func__, stream);
  if (!current()) return kInvalidContext;
  if (current() != function->context) return kInvalidHandle;
  if (!blocks || !threads || threads > 1024 || !arguments || extra) return kInvalidValue;
  if (blocks_y * blocks_z * threads_y * threads_z != 1 || shared_bytes) return kNotSupported;
  const std::lock_guard lock(launching);  // a module has one set of fibers
  if (!capturing) return function->launch(blocks, threads, arguments);
  graph.push_back({function, blocks, threads, function->copy_arguments(arguments)});
  return kSuccess;
}

// Every other function gets a stub of its own, so that a call to it is recorded by name.
constexpr size_t kStubs = 1024;
std::vector<std::string> stub_names;

__attribute__((noinline)) int refuse(size_t stub) {
  record(stub_names[stub]);
  return kNotSupported;
}

template <size_t kIndex>
int stub() {
  return refuse(kIndex);
}

template <size_t... kIndex>
constexpr std::array<int (*)(), kStubs> make_stubs(std::index_sequence<kIndex...>) {
  return {stub<kIndex>...};
}

void* look_up(const std::string& name) {
#define OFFER(function) \
  if (name == #function) return reinterpret_cast<void*>(function)
  OFFER(cuInit);
  OFFER(cuDeviceGet);
  OFFER(cuDevicePrimaryCtxRetain);
  OFFER(cuCtxPushCurrent);
  OFFER(cuCtxPopCurrent);
  OFFER(cuModuleLoadData);
  OFFER(cuModuleGetFunction);
  OFFER(cuLaunchKernel);
  static constexpr auto stubs = make_stubs(std::make_index_sequence<kStubs>{});
  if (stub_names.size() == kStubs) return nullptr;
  stub_names.push_back(name);
  return reinterpret_cast<void*>(stubs[stub_names.size() - 1]);
}

}  // namespace

#pragma GCC visibility push(default)

extern "C" int cuGetProcAddress_v2(const char* name, void** function, int, uint64_t, int* found) {
  *function = look_up(name);
  if (found) *found = *function ? 0 : 1;
  return kSuccess;
}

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
  return kSuccess;
}

#pragma GCC visibility pop
