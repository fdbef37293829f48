// A c10d back end that hands each collective to `carry` in nccl.py, and has finished on return.
#pragma once

#include <torch/csrc/utils/pybind.h>

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "kernels.h"

namespace pretend {

using Tensors = std::vector<at::Tensor>;
using Result = c10::intrusive_ptr<c10d::Work>;

struct Finished : c10d::Work {
  c10::intrusive_ptr<c10::ivalue::Future> future =
      c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors());

  explicit Finished(const Tensors& outputs) {
    future->markCompleted(outputs);
    finish();
  }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override { return future; }
  Tensors result() override { return future->value().toTensorVector(); }
};

inline std::atomic<long> collectives{0};

class Nccl : public c10d::Backend {
 public:
  Nccl(int rank, int size) : Backend(rank, size) {}

  // torch frees a back end on any thread, so the function is leaked and needs no GIL then.
  void connect(py::function carry) { carry_ = carry.release(); }

  const std::string getBackendName() const override { return "nccl"; }
  void setSequenceNumberForGroup() override {}
  uint64_t getSequenceNumberForGroup() override { return 0; }

  Result broadcast(Tensors& both, const c10d::BroadcastOptions& options) override {
    return carry("broadcast", both, both, options.rootRank);
  }
  Result allreduce(Tensors& both, const c10d::AllreduceOptions& options) override {
    return carry("all_reduce", both, both, options.reduceOp.op_);
  }
  Result reduce(Tensors& both, const c10d::ReduceOptions& options) override {
    return carry("reduce", both, both, options.rootRank);
  }
  Result alltoall_base(at::Tensor& to, at::Tensor& from, std::vector<int64_t>& sizes,
                       std::vector<int64_t>&, const c10d::AllToAllOptions&) override {
    TORCH_CHECK(sizes.empty(), "The pretend NCCL has only the all-to-all of equal parts");
    return carry("all_to_all", {to}, {from});
  }
  Result allgather(std::vector<Tensors>& to, Tensors& from,
                   const c10d::AllgatherOptions&) override {
    return carry("all_gather", to[0], from);
  }
  Result _allgather_base(at::Tensor& to, at::Tensor& from, const c10d::AllgatherOptions&) override {
    return carry("all_gather", {to}, {from});
  }
  Result allgather_into_tensor_coalesced(Tensors& to, Tensors& from,
                                         const c10d::AllgatherOptions&) override {
    for (size_t i = 0; i < to.size(); ++i) carry("all_gather", {to[i]}, {from[i]});
    return c10::make_intrusive<Finished>(to);
  }
  Result _reduce_scatter_base(at::Tensor& to, at::Tensor& from,
                              const c10d::ReduceScatterOptions& options) override {
    return carry("reduce_scatter", {to}, {from}, options.reduceOp.op_);
  }
  Result reduce_scatter_tensor_coalesced(Tensors& to, Tensors& from,
                                         const c10d::ReduceScatterOptions& options) override {
    for (size_t i = 0; i < to.size(); ++i) _reduce_scatter_base(to[i], from[i], options);
    return c10::make_intrusive<Finished>(to);
  }
  Result gather(std::vector<Tensors>& to, Tensors& from,
                const c10d::GatherOptions& options) override {
    return carry("gather", to.empty() ? Tensors{} : to[0], from, options.rootRank);
  }
  Result scatter(Tensors& to, std::vector<Tensors>& from,
                 const c10d::ScatterOptions& options) override {
    return carry("scatter", to, from.empty() ? Tensors{} : from[0], options.rootRank);
  }
  Result barrier(const c10d::BarrierOptions&) override {
    wait_for_device("barrier");
    return carry("barrier", {}, {});
  }

 private:
  // `detail` is the root's rank, or the reduction.
  Result carry(const char* name, const Tensors& outputs, const Tensors& inputs, int detail = 0) {
    ++collectives;
    if (std::none_of(inputs.begin(), inputs.end(), is_hollow)) {
      const py::gil_scoped_acquire gil;
      carry_(name, outputs, inputs, detail);
    }
    return c10::make_intrusive<Finished>(outputs);
  }

  py::handle carry_;
};

}  // namespace pretend
