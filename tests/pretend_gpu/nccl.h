// A c10d back end that hands each collective to `carry` in nccl.py, and keeps NCCL's streams.
#pragma once

#include <c10/core/StreamGuard.h>
#include <pybind11/chrono.h>
#include <torch/csrc/utils/pybind.h>

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "kernels.h"

namespace pretend {

using Tensors = std::vector<at::Tensor>;
using Sizes = std::vector<int64_t>;
using Result = c10::intrusive_ptr<c10d::Work>;

// As in ProcessGroupNCCL, waiting orders the current stream and does not stop the host. Until then
// the work keeps its tensors from the allocator.
class Queued : public c10d::Work {
 public:
  Queued(Stream stream, const Tensors& outputs, Tensors kept)
      : stream_(stream), end_(end_of(stream)), kept_(std::move(kept)) {
    const c10::StreamGuard guard(stream);
    future_ = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(),
                                                       std::vector{stream.device()});
    future_->markCompleted(outputs);
    finish();
  }
  // If nobody waits, the watchdog keeps the tensors until the collective has finished.
  ~Queued() override {
    for (const at::Tensor& tensor : kept_) record_stream(tensor.storage().data(), stream_);
  }
  bool wait(std::chrono::milliseconds timeout) override {
    synchronize();
    if (timeout.count()) wait_for(end_, "a collective with a time-out");
    return true;
  }
  void synchronize() override {
    order_after(current_stream(stream_.device()), end_);
    kept_.clear();
  }
  bool isCompleted() override { return host_passes(end_), true; }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override { return future_; }
  Tensors result() override { return future_->value().toTensorVector(); }

 private:
  Stream stream_;
  Clock end_;
  Tensors kept_;
  c10::intrusive_ptr<c10::ivalue::Future> future_;
};

inline std::atomic<long> collectives{0};
inline auto& launch_order = *new std::vector<int>;  // the communicator of each collective

class Nccl : public c10d::Backend {
 public:
  Nccl(int rank, int size, int number, std::chrono::milliseconds timeout)
      : Backend(rank, size),
        number_(number),
        options_(c10::make_intrusive<Options>("nccl", timeout)) {}

  // torch frees a back end on any thread, so the communicator is leaked and needs no GIL then.
  void connect(py::object communicator) { communicator_ = communicator.release(); }

  const std::string getBackendName() const override { return "nccl"; }
  c10::intrusive_ptr<Options> getBackendOptions() override { return options_; }
  void setTimeout(std::chrono::milliseconds timeout) override {
    options_->timeout = timeout;
    const py::gil_scoped_acquire gil;
    communicator_.attr("timeout") = timeout;
  }
  void setSequenceNumberForGroup() override {}
  uint64_t getSequenceNumberForGroup() override { return sequence_; }
  void eagerConnectSingleDevice(Device) override { note_first("eager_connect", 0); }

  Result broadcast(Tensors& both, const c10d::BroadcastOptions& options) override {
    return carry("broadcast", options.asyncOp, both, both, options.rootRank);
  }
  Result allreduce(Tensors& both, const c10d::AllreduceOptions& options) override {
    return carry("all_reduce", options.asyncOp, both, both, options.reduceOp.op_);
  }
  Result reduce(Tensors& both, const c10d::ReduceOptions& options) override {
    return carry("reduce", options.asyncOp, both, both, options.rootRank);
  }
  Result alltoall_base(at::Tensor& to, at::Tensor& from, Sizes& to_sizes, Sizes& from_sizes,
                       const c10d::AllToAllOptions& options) override {
    if (to_sizes.empty() && from_sizes.empty())
      return carry("all_to_all", options.asyncOp, {to}, {from});
    ++sequence_;
    const Stream stream = launch("all_to_all", options.asyncOp, {to}, {from}, 0, [&] {
      communicator_.attr("carry_unequal")(to, from, to_sizes, from_sizes);
    });
    return finish(stream, options.asyncOp, {to}, {from});
  }
  Result allgather(std::vector<Tensors>& to, Tensors& from,
                   const c10d::AllgatherOptions& options) override {
    return carry("all_gather", options.asyncOp, to[0], from);
  }
  Result _allgather_base(at::Tensor& to, at::Tensor& from,
                         const c10d::AllgatherOptions& options) override {
    return carry("all_gather", options.asyncOp, {to}, {from});
  }
  Result allgather_into_tensor_coalesced(Tensors& to, Tensors& from,
                                         const c10d::AllgatherOptions& options) override {
    return carry_each("all_gather", options.asyncOp, to, from, 0);
  }
  Result _reduce_scatter_base(at::Tensor& to, at::Tensor& from,
                              const c10d::ReduceScatterOptions& options) override {
    return carry("reduce_scatter", options.asyncOp, {to}, {from}, options.reduceOp.op_);
  }
  Result reduce_scatter_tensor_coalesced(Tensors& to, Tensors& from,
                                         const c10d::ReduceScatterOptions& options) override {
    return carry_each("reduce_scatter", options.asyncOp, to, from, options.reduceOp.op_);
  }
  Result gather(std::vector<Tensors>& to, Tensors& from,
                const c10d::GatherOptions& options) override {
    return carry("gather", options.asyncOp, to.empty() ? Tensors{} : to[0], from, options.rootRank);
  }
  Result scatter(Tensors& to, std::vector<Tensors>& from,
                 const c10d::ScatterOptions& options) override {
    return carry("scatter", options.asyncOp, to, from.empty() ? Tensors{} : from[0],
                 options.rootRank);
  }
  Result barrier(const c10d::BarrierOptions& options) override {
    const Result work = carry("barrier", options.asyncOp, {}, {});
    work->wait();
    wait_for_device(device_, "barrier");
    return work;
  }
  Result send(Tensors& from, int peer, int) override {
    return finish(launch("send", true, {}, from, peer), true, {}, from);
  }
  Result recv(Tensors& to, int peer, int) override {
    return finish(launch("recv", true, to, {}, peer), true, to, {});
  }

 private:
  // `detail` is the root's rank, or the reduction.
  Result carry(const std::string& name, bool is_async, const Tensors& outputs,
               const Tensors& inputs, int detail = 0) {
    ++sequence_;
    return finish(launch(name, is_async, outputs, inputs, detail), is_async, outputs, inputs);
  }

  // Coalesced collectives are one launch, with one sequence number.
  Result carry_each(const std::string& name, bool is_async, const Tensors& to, const Tensors& from,
                    int detail) {
    ++sequence_;
    const Stream stream = launch(name, is_async, to, from, detail, [&] {
      for (size_t i = 0; i < to.size(); ++i)
        communicator_.attr("carry")(name, Tensors{to[i]}, Tensors{from[i]}, detail);
    });
    return finish(stream, is_async, to, from);
  }

  // An asynchronous collective runs on the communicator's stream, and any other on the caller's.
  // If `exchange` is given, it moves the data in place of one call of `carry` in nccl.py.
  Stream launch(const std::string& name, bool is_async, const Tensors& outputs,
                const Tensors& inputs, int detail, const std::function<void()>& exchange = {}) {
    ++collectives;
    {
      const std::lock_guard lock(books);
      launch_order.push_back(number_);
    }
    note_first(name, detail);
    if (std::none_of(inputs.begin(), inputs.end(), is_hollow) &&
        std::none_of(outputs.begin(), outputs.end(), is_hollow)) {
      const py::gil_scoped_acquire gil;
      if (exchange)
        exchange();
      else
        communicator_.attr("carry")(name, outputs, inputs, detail);
    }
    if (!inputs.empty() || !outputs.empty())
      device_ = (inputs.empty() ? outputs : inputs)[0].device();
    const Stream caller = current_stream(device_);
    if (!own_ || own_->device() != caller.device()) own_ = new_stream(device_);
    const Stream stream = is_async ? *own_ : caller;
    order_after(stream, end_of(caller));
    const bool only_sends =
        name == "broadcast" ? detail == rank_ : name == "reduce" && detail != rank_;
    for (const at::Tensor& tensor : inputs) touch(tensor, false, "NCCL's " + name, stream);
    for (const at::Tensor& tensor : outputs) touch(tensor, !only_sends, "NCCL's " + name, stream);
    enter({"collective", name, queue_of(stream), number_,
           std::max(total_size(inputs), total_size(outputs))});
    return stream;
  }

  static size_t total_size(const Tensors& tensors) {
    size_t bytes = 0;
    for (const at::Tensor& tensor : tensors) bytes += size_of(tensor);
    return bytes;
  }

  static Result finish(Stream stream, bool is_async, const Tensors& outputs, Tensors inputs) {
    inputs.insert(inputs.end(), outputs.begin(), outputs.end());
    return c10::make_intrusive<Queued>(stream, outputs, is_async ? inputs : Tensors{});
  }

  // Only the first call of a kind can open a connection.
  void note_first(const std::string& name, int detail) {
    const py::gil_scoped_acquire gil;
    if (seen_.emplace(name, detail).second) communicator_.attr("note_first")(name, detail);
  }

  const int number_;
  const c10::intrusive_ptr<Options> options_;
  py::handle communicator_;
  std::atomic<uint64_t> sequence_{0};
  std::set<std::pair<std::string, int>> seen_;
  Device device_ = kCUDA;
  optional<Stream> own_;
};

}  // namespace pretend
