// Enters in the books the bytes of tensors that the device or the host touches.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/record_function.h>

#include "memory.h"

namespace pretend {

inline Bytes bytes_of(const at::Tensor& tensor) {
  const size_t size = tensor.itemsize();
  Bytes bytes{uintptr_t(tensor.storage().data()) + tensor.storage_offset() * size, size};
  if (tensor.is_non_overlapping_and_dense()) return {bytes.begin, tensor.numel() * size};
  std::vector<std::pair<size_t, size_t>> dims;
  for (int i = 0; i < tensor.dim(); ++i)
    if (tensor.size(i) > 1 && tensor.stride(i))
      dims.emplace_back(tensor.stride(i) * size, tensor.size(i));
  std::sort(dims.begin(), dims.end());
  for (const auto& [stride, count] : dims) {
    if (stride == bytes.width && bytes.repeats.empty())
      bytes.width *= count;
    else
      bytes.repeats.emplace_back(count, stride);
  }
  return bytes;
}

inline bool has_bytes(const at::Tensor& tensor) {
  return tensor.defined() && tensor.has_storage() && !tensor._is_zerotensor() &&
         !tensor.key_set().has(c10::DispatchKey::Python) && tensor.numel();
}

inline size_t size_of(const at::Tensor& tensor) {
  return keeps_log && has_bytes(tensor) ? bytes_of(tensor).size() : 0;
}

// How often an operator moves an argument's bytes: twice if it reads them and writes them back.
inline int trips_of(const c10::FunctionSchema& schema, const c10::Argument& argument) {
  static const std::set<std::string> only_write = {
      "aten::copy_",    "aten::fill_",   "aten::zero_",          "aten::normal_",
      "aten::uniform_", "aten::random_", "aten::_foreach_copy_", "aten::_foreach_zero_"};
  if (!argument.alias_info() || !argument.alias_info()->isWrite() || argument.is_out()) return 1;
  // torch's fused optimizers declare that they write gradients, which they do only to unscale them.
  return argument.name() == "grads" || only_write.count(schema.name()) ? 1 : 2;
}

inline void enter_kernel(const std::string& name, Device device, size_t bytes) {
  enter({"kernel", name, queue_of(current_stream(device)), 0, bytes});
}

inline void touch(const at::Tensor& tensor, bool writes, const std::string& by, Stream stream) {
  if (!finds_races || !has_bytes(tensor)) return;
  TORCH_CHECK(tensor.storage().data(), "CUDA error: an illegal memory access was encountered: ", by,
              " was given a tensor whose storage has been freed");
  touch({bytes_of(tensor), writes, by}, stream);
}

inline void touch(const at::Tensor& tensor, bool writes, const std::string& by) {
  if (tensor.is_cuda()) touch(tensor, writes, by, current_stream(tensor.device()));
}

// It lives while an operator that has been logged runs, so that those it calls are not logged too.
struct Logged : at::ObserverContext {
  static inline thread_local bool is_running = false;
  Logged() { is_running = true; }
  ~Logged() override { is_running = false; }
};

// Sees every call of an operator, and enters those in which the CPU works on pinned memory.
inline std::unique_ptr<at::ObserverContext> observe_host(const at::RecordFunction& call) {
  std::vector<std::pair<size_t, at::Tensor>> pinned;
  const auto inputs = call.inputs();
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (!inputs[i].isTensor() && !inputs[i].isTensorList()) continue;
    for (const c10::IValue& value :
         inputs[i].isTensor() ? c10::ArrayRef<c10::IValue>(inputs[i]) : inputs[i].toListRef()) {
      const at::Tensor& tensor = value.toTensor();
      if (tensor.defined() && !tensor.is_cpu()) return nullptr;
      if (has_bytes(tensor) && is_pinned(tensor.storage().data())) pinned.emplace_back(i, tensor);
    }
  }
  if (pinned.empty() || !call.operator_name()) return nullptr;
  const auto op = c10::Dispatcher::singleton().findSchema(*call.operator_name());
  const std::string& name = op->schema().name();
  // An operator without a kernel of its own calls others. `numpy` and `tolist` call resolve_conj.
  const bool reads_views = name == "aten::resolve_conj";
  if (!op->hasKernelForDispatchKey(c10::DispatchKey::CPU) && name != "aten::copy_" && !reads_views)
    return nullptr;
  if (name == "aten::set_" || name == "aten::resize_" || name == "aten::is_set_to") return nullptr;
  size_t bytes = 0;
  for (const auto& [i, tensor] : pinned) {
    if (!op->schema().arguments()[i].alias_info() || op->schema().is_mutable())
      bytes += size_of(tensor) * trips_of(op->schema(), op->schema().arguments()[i]);
    const c10::AliasInfo* alias = op->schema().arguments()[i].alias_info();
    if (!alias || alias->isWrite() || reads_views)
      touch({bytes_of(tensor), alias && alias->isWrite(), name}, std::nullopt);
  }
  if (!bytes || Logged::is_running) return nullptr;
  enter({"kernel", name, kHost, 0, bytes});
  return std::make_unique<Logged>();
}

inline void register_observer() {
  at::addGlobalCallback(at::RecordFunctionCallback(observe_host)
                            .needsInputs(true)
                            .scopes({at::RecordScope::FUNCTION}));
}

}  // namespace pretend
