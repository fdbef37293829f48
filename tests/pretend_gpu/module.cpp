// The Python module. One translation unit, since torch's headers take most of the build.
#include "kernels.h"
#include "nccl.h"

using namespace pretend;

// A race can come to light in a destructor: while an exception is raised, or as Python ends.
static std::function<void(std::string)> from_any_thread(py::function function) {
  return [function = function.release()](std::string text) {
    if (!Py_IsInitialized()) return;
    const py::gil_scoped_acquire gil;
    const py::error_scope raised;
    function(text);
  };
}

PYBIND11_MODULE(pretend_gpu, module) {
  module.def("plug_in", [](int count, bool is_hollow, py::function note_wait,
                           optional<py::function> note_race) {
    TORCH_CHECK(count <= kMostDevices, "There are at most ", kMostDevices, " pretend GPUs");
    hollow = is_hollow;
    on_wait = from_any_thread(note_wait);
    if ((finds_races = note_race.has_value())) {
      on_race = from_any_thread(*note_race);
      register_observer();
    }
    register_device(count);
    register_kernels();
  });
  module.def("exchange_device", [](int index) -> int {
    return Guard().exchangeDevice(Device(kCUDA, index < 0 ? -1 : index)).index();
  });
  module.def("current_stream",
             [](int device) { return current_stream(Device(kCUDA, device)).id(); });
  module.def("set_stream", [](int device, long id) {
    Guard().exchangeStream(stream_on(Device(kCUDA, device), id));
  });
  module.def("synchronize", [](int device) { Guard().synchronizeDevice(device); });
  module.def("extent", [](const Tensor& tensor) -> std::pair<uintptr_t, size_t> {
    if (!tensor.numel()) return {};
    const Bytes bytes = bytes_of(tensor);
    return {bytes.begin, bytes.end() - bytes.begin};
  });
  // Each span is an address, a length and whether it is written. The host is device -1.
  module.def("touch", [](std::vector<std::tuple<uintptr_t, size_t, bool>> spans, std::string by,
                         int device, long id) {
    const auto stream = device < 0 ? optional<Stream>() : stream_on(Device(kCUDA, device), id);
    for (const auto& [address, bytes, writes] : spans)
      touch({{address, bytes}, writes, by}, stream);
  });
  // The bytes in use, and the most since the last call. Pinned memory follows the devices.
  module.def("take_memory", [] {
    const std::lock_guard lock(books);
    return std::pair(in_use, std::exchange(peaks, in_use));
  });
  module.def("take_launch_order", [] {
    const std::lock_guard lock(books);
    return std::exchange(launch_order, {});
  });
  module.def("keep_log", [](bool keeps) { keeps_log = keeps; });
  module.def("set_thread", [](long thread) { host_thread = thread; });
  module.def("enter", [](std::string kind, std::string name, long queue, long detail, size_t bytes,
                         size_t uploaded, size_t downloaded, double seconds) {
    return enter({kind, name, queue, detail, bytes, uploaded, downloaded, seconds});
  });
  module.def("take_log", [] {
    std::vector<Entry> taken;
    {
      const std::lock_guard lock(log_lock);
      taken.swap(entries);
    }
    py::list tuples;
    for (const Entry& e : taken)
      tuples.append(py::make_tuple(e.kind, e.name, e.queue, e.detail, e.bytes, e.uploaded,
                                   e.downloaded, e.seconds, e.thread, e.number));
    return tuples;
  });
  module.def("is_pinned", [](uintptr_t address) { return is_pinned((void*)address); });
  module.def("forbid_storage", [](size_t storage, std::string message) {
    ((c10::StorageImpl*)storage)->release_data_and_set_meta_custom_data_ptr_error_msg_(message);
  });
  module.def("on_host", on_host);
  module.def("resize_storage", resize_storage);
  module.def("launches", [] { return long(launches); });
  module.def("collectives", [] { return long(collectives); });
  py::class_<Nccl, c10d::Backend, c10::intrusive_ptr<Nccl>>(module, "Nccl")
      .def(py::init<int, int, int, std::chrono::milliseconds>())
      .def_property_readonly("options", &Nccl::getBackendOptions)
      .def("_set_default_timeout", &Nccl::setTimeout)
      .def("connect", &Nccl::connect);
}
