// torch's operators on the device. They run the CPU's kernels, under CUDA's rules about devices.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/native/ForeachUtils.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <torch/library.h>

#include <set>

#include "accesses.h"
#include "device.h"

namespace pretend {

using at::IntArrayRef;
using at::Tensor;
using c10::DispatchKey;
using c10::IValue;
using std::optional;

// Whether a hollow device skips the work. Small integers and doubles steer the host, so they stay.
inline bool is_hollow(const Tensor& tensor) {
  return hollow && tensor.is_cuda() &&
         (uintptr_t(tensor.storage().data()) >= kNowhere ||
          (tensor.is_floating_point() && tensor.scalar_type() != at::kDouble));
}

// The same memory as a CPU tensor. A kernel that resizes it gets new memory.
inline Tensor on_host(const Tensor& tensor) {
  if (!tensor.is_cuda()) return tensor;
  const c10::Storage& real = tensor.storage();
  const c10::Storage borrowed({}, real.nbytes(), c10::DataPtr(real.mutable_data(), at::kCPU),
                              c10::GetCPUAllocator(), /*resizable=*/true);
  Tensor alias = at::detail::make_tensor<c10::TensorImpl>(
      c10::Storage(borrowed), c10::DispatchKeySet(DispatchKey::CPU), tensor.dtype());
  alias.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(),
                                                     tensor.storage_offset());
  alias._set_neg(tensor.is_neg());
  alias._set_conj(tensor.is_conj());
  return alias;
}

inline Tensor empty(IntArrayRef sizes, optional<at::ScalarType> dtype, optional<at::Layout>,
                    optional<Device> device, optional<bool> pinned,
                    optional<at::MemoryFormat> format) {
  TORCH_CHECK(!pinned.value_or(false), "Only dense CPU tensors can be pinned");
  const c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(sizes, &device_memory, c10::DispatchKeySet(DispatchKey::CUDA),
                                   c10::dtype_or_default(dtype), format);
}

inline Tensor empty_strided(IntArrayRef sizes, IntArrayRef strides, optional<at::ScalarType> dtype,
                            optional<at::Layout>, optional<Device> device, optional<bool>) {
  const c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(sizes, strides, &device_memory,
                                           c10::DispatchKeySet(DispatchKey::CUDA),
                                           c10::dtype_or_default(dtype));
}

inline void resize_storage(const c10::Storage& storage, size_t bytes) {
  const c10::DeviceGuard guard(storage.device());
  c10::DataPtr moved = device_memory.allocate(bytes);
  const size_t kept = std::min(bytes, storage.nbytes());
  touch({{uintptr_t(storage.data()), kept}, false, "resize_"}, current_stream(storage.device()));
  touch({{uintptr_t(moved.get()), kept}, true, "resize_"}, current_stream(storage.device()));
  if (kept) enter_kernel("resize_", storage.device(), 2 * kept);
  if (kept && !hollow) memcpy(moved.get(), storage.data(), kept);
  storage.set_data_ptr_noswap(std::move(moved));
  storage.set_nbytes(bytes);
}

inline void make_room(const Tensor& tensor) {
  const size_t needed = at::detail::computeStorageNbytes(
      tensor.sizes(), tensor.strides(), tensor.itemsize(), tensor.storage_offset());
  if (needed > tensor.storage().nbytes()) resize_storage(tensor.storage(), needed);
}

inline const Tensor& resize_(const Tensor& tensor, IntArrayRef sizes,
                             optional<at::MemoryFormat> format) {
  if (tensor.sizes() != sizes) tensor.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  if (format) tensor.unsafeGetTensorImpl()->empty_tensor_restride(*format);
  make_room(tensor);
  return tensor;
}

inline Tensor& set_part(Tensor& tensor, c10::Storage storage, int64_t offset, IntArrayRef sizes,
                        IntArrayRef strides) {
  TORCH_CHECK(storage.device() == tensor.device(), "Attempted to set the storage of a tensor on ",
              tensor.device(), " to a storage on ", storage.device());
  c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  impl.set_storage_keep_dtype(storage);
  strides.data() ? impl.set_sizes_and_strides(sizes, strides) : impl.set_sizes_contiguous(sizes);
  impl.set_storage_offset(offset);
  make_room(tensor);
  return tensor;
}

inline Tensor& set_whole(Tensor& tensor, c10::Storage storage) {
  return set_part(tensor, storage, 0, {int64_t(storage.nbytes() / tensor.itemsize())}, {});
}

// Between devices, torch orders the copy with the current streams of both.
inline void enter_device_copy(const Tensor& to, const Tensor& from) {
  const Stream source = current_stream(from.device()), target = current_stream(to.device());
  if (source != target) order_after(source, end_of(target));
  touch(from, false, "copy_", source);
  touch(to, true, "copy_", source);
  enter_kernel("aten::copy_", from.device(), size_of(from) + size_of(to));
  if (source != target) order_after(target, end_of(source));
}

inline void enter_host_copy(const Tensor& device, const Tensor& host, bool uploads, bool waits) {
  const Stream stream = current_stream(device.device());
  const bool pinned = is_pinned(host.storage().data());
  touch(device, uploads, "copy_", stream);
  const size_t bytes = size_of(device);
  enter({"kernel", uploads ? "upload" : "download", queue_of(stream), 0, bytes, bytes * uploads,
         bytes * !uploads});
  if (pinned) touch(host, !uploads, "copy_", stream);
  if (pinned && !waits) return record_stream(host.storage().data(), stream);
  // The driver copies pageable memory in step with the host, whatever was asked for. An upload
  // may still be on its way from the driver's own buffer.
  wait_for(uploads && !waits ? Clock() : end_of(stream), uploads ? "upload" : "download");
}

inline Tensor& copy_(Tensor& to, const Tensor& from, bool non_blocking) {
  if (!to.numel() || to.is_meta()) return to;
  TORCH_CHECK(!from.is_meta(), "Cannot copy out of meta tensor; no data!");
  ++launches;
  if (to.is_cuda() && from.is_cuda())
    enter_device_copy(to, from);
  else
    enter_host_copy(to.is_cuda() ? to : from, to.is_cuda() ? from : to, to.is_cuda(),
                    !non_blocking);
  const at::DisableRecordFunctionGuard not_the_hosts_work;
  if (is_hollow(to) || is_hollow(from)) return to;
  from._is_zerotensor() ? on_host(to).zero_() : on_host(to).copy_(on_host(from));
  return to;
}

inline at::Scalar item(const Tensor& tensor) {
  touch(tensor, false, "item");
  wait_for_device(tensor.device(), "item");
  return is_hollow(tensor) ? at::Scalar(0) : on_host(tensor).item();
}

// A copy with `change` applied to the tensors in it.
template <class Change>
IValue map_tensors(const IValue& value, Change change) {
  if (value.isTensor()) return value.toTensor().defined() ? change(value.toTensor()) : value;
  if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
  c10::impl::GenericList changed(value.toList().elementType());
  for (const IValue& each : value.toListRef()) changed.push_back(map_tensors(each, change));
  return changed;
}

// One call of an operator that has no kernel above.
class Call {
 public:
  Call(const c10::OperatorHandle& op, torch::jit::Stack& stack)
      : op_(op), schema_(op.schema()), stack_(stack) {
    arguments_ = torch::jit::pop(stack, schema_.arguments().size());
    for (size_t i = 0; i < arguments_.size(); ++i) inspect(schema_.arguments()[i], arguments_[i]);
    if (kReadBack.count(schema_.name())) wait_for_device(device_.value_or(kCUDA), schema_.name());
    ++launches;
  }

  void run() {
    compute();
    enter_kernel(schema_.name(), device_.value_or(kCUDA), bytes_);
  }

 private:
  void compute() {
    const at::DisableRecordFunctionGuard not_the_hosts_work;
    if (skipped_ && written_.size() >= schema_.returns().size()) {
      if (schema_.name() == "aten::abs")  // it leaves the shape of its result to its kernel
        resize_(written_[0].toTensor(), arguments_[0].toTensor().sizes(), {});
      stack_.insert(stack_.end(), written_.begin(), written_.begin() + schema_.returns().size());
      return;
    }
    const Device stand_in(skipped_ ? at::kMeta : at::kCPU);
    torch::jit::Stack values;
    for (const IValue& argument : arguments_)
      values.push_back(argument.isDevice() ? IValue(stand_in) : map_tensors(argument, [&](auto& t) {
        return lend(t);
      }));
    op_.redispatchBoxed(c10::DispatchKeySet(skipped_ ? DispatchKey::Meta : DispatchKey::CPU),
                        &values);
    for (const auto& [real, alias] : lent_)
      if (!skipped_ && (alias.sizes() != real.sizes() || alias.data_ptr() != real.data_ptr())) {
        on_host(resize_(real, alias.sizes(), {})).copy_(alias);
        touch(real, true, schema_.name());
      }
    for (const IValue& result : values)
      stack_.push_back(map_tensors(result, [&](auto& t) { return take_back(t); }));
  }

  // The host needs their results, or the size of them.
  static inline const std::set<std::string> kReadBack = {
      "aten::nonzero",  "aten::equal",      "aten::masked_select",      "aten::bincount",
      "aten::_unique2", "aten::unique_dim", "aten::unique_consecutive", "aten::repeat_interleave"};

  void inspect(const c10::Argument& declared, const IValue& value) {
    TORCH_CHECK(!value.isGenerator(),
                "Expected a 'cuda' device type for generator but found 'cpu'");
    const bool is_written = declared.alias_info() && declared.alias_info()->isWrite();
    const bool is_index = value.isOptionalTensorList();
    if (is_written) written_.push_back(value);
    if (value.isDevice() && value.toDevice().has_index()) device_ = value.toDevice();
    map_tensors(value, [&](const Tensor& tensor) {
      const Device device = device_.value_or(kCUDA);
      if (is_index && tensor.scalar_type() == at::kBool) wait_for_device(device, "index by a mask");
      if (is_index && tensor.is_cpu() && tensor.dim())
        wait_for_device(device, "upload of an index");
      const bool is_scalar = value.isTensor() && !tensor.dim() && !is_written;
      if (tensor.is_cpu() && (is_index || is_scalar)) return tensor;
      TORCH_CHECK(!device_ || *device_ == tensor.device(),
                  "Expected all tensors to be on the same device, but found at least two devices, ",
                  *device_, " and ", tensor.device(), ", in ", schema_.name());
      device_ = tensor.device();
      skipped_ |= is_hollow(tensor);
      if (schema_.name() == "aten::set_" || schema_.name() == "aten::is_set_to") return tensor;
      touch(tensor, is_written, schema_.name());
      bytes_ += size_of(tensor) * trips_of(schema_, declared);
      return tensor;
    });
  }

  Tensor lend(const Tensor& real) {
    if (!real.is_cuda()) return real;
    for (const auto& [earlier, alias] : lent_)
      if (earlier.is_same(real)) return alias;
    lent_.emplace_back(real, skipped_ ? Tensor(at::detail::empty_strided_meta(
                                            real.sizes(), real.strides(), real.scalar_type()))
                                      : on_host(real));
    return lent_.back().second;
  }

  Tensor take_back(const Tensor& result) {
    for (const auto& [real, alias] : lent_)
      if (alias.is_same(result)) return real;
    const Tensor dense = result.is_non_overlapping_and_dense() ? result : result.contiguous();
    Tensor moved =
        empty_strided(dense.sizes(), dense.strides(), dense.scalar_type(), {}, device_, {});
    if (!skipped_ && !is_hollow(moved)) on_host(moved).copy_(dense);
    touch(moved, true, schema_.name());
    bytes_ += size_of(moved);
    return moved;
  }

  const c10::OperatorHandle& op_;
  const c10::FunctionSchema& schema_;
  torch::jit::Stack& stack_;
  std::vector<IValue> arguments_, written_;
  std::vector<std::pair<Tensor, Tensor>> lent_;
  optional<Device> device_;
  bool skipped_ = false;
  size_t bytes_ = 0;
};

inline void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  Call(op, *stack).run();
}

// A foreach call is one launch where CUDA's fast route applies, and one per tensor elsewhere.
inline void count_foreach(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto arguments = torch::jit::last(*stack, op.schema().arguments().size());
  std::vector<std::vector<Tensor>> lists;
  for (const IValue& argument : arguments)
    if (argument.isTensorList()) lists.push_back(argument.toTensorVector());
  const std::vector<at::TensorList> views(lists.begin(), lists.end());
  const bool is_copy = op.schema().name() == "aten::_foreach_copy_";
  bool fast = at::native::check_fast_path_restrictions(views, {}, false, is_copy);
  if (arguments.size() > 1 && arguments[1].isTensor() && arguments[1].toTensor().is_cuda())
    fast &= arguments[1].toTensor().scalar_type() == lists[0][0].scalar_type();

  const long before = launches;
  if (fast && is_hollow(lists[0][0])) {
    size_t bytes = 0;
    for (size_t i = 0; i < lists.size(); ++i)
      for (const Tensor& tensor : lists[i]) {
        touch(tensor, !i && op.schema().is_mutable(), op.schema().name());
        bytes += size_of(tensor) * trips_of(op.schema(), op.schema().arguments()[i]);
      }
    enter_kernel(op.schema().name(), lists[0][0].device(), bytes);
  }
  if (fast && is_hollow(lists[0][0]) && op.schema().returns().empty()) {
    torch::jit::drop(*stack, arguments.size());
  } else if (fast && is_hollow(lists[0][0])) {
    const at::TensorOptions like = lists[0][0].options();
    const auto dtype = arguments[2].toOptional<at::ScalarType>();
    const Tensor norms = lists[0][0].new_empty(
        {long(lists[0].size())}, like.dtype(dtype ? dtype : lists[0][0].scalar_type()));
    torch::jit::drop(*stack, arguments.size());
    stack->push_back(norms.unbind());
  } else {
    op.redispatchBoxed(c10::DispatchKeySet(DispatchKey::CPU), stack);  // a loop over the tensors
  }
  if (fast) launches = before + 1;
}

inline void register_kernels() {
  const auto library = [](const char* name) -> torch::Library& {
    return *new torch::Library(torch::Library::IMPL, name, DispatchKey::CUDA, __FILE__, __LINE__);
  };
  library("_").fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
  torch::Library& aten = library("aten");
  aten.impl("empty.memory_format", empty);
  aten.impl("empty_strided", empty_strided);
  aten.impl("resize_", resize_);
  aten.impl("set_.source_Storage", set_whole);
  aten.impl("set_.source_Storage_storage_offset", set_part);
  aten.impl("copy_", copy_);
  aten.impl("_local_scalar_dense", item);
  aten.impl("record_stream",
            [](Tensor& tensor, Stream stream) { record_stream(tensor.storage().data(), stream); });
  aten.impl("as_strided", at::native::as_strided_tensorimpl);
  aten.impl("view", at::native::view);
  aten.impl("view_as_real", at::native::view_as_real);
  aten.impl("view_as_complex", at::native::view_as_complex);
  aten.impl("unfold", at::native::unfold);
  aten.impl("_reshape_alias", at::native::_reshape_alias);
  for (const char* name :
       {"_foreach_copy_", "_foreach_norm.Scalar", "_foreach_add_.List", "_foreach_mul_.Tensor",
        "_foreach_mul_.Scalar", "_foreach_zero_", "_foreach_add_.Scalar", "_foreach_div_.Scalar"})
    aten.impl(name, torch::CppFunction::makeFromBoxedFunction<&count_foreach>());
}

}  // namespace pretend
