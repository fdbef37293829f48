// The Python module. One translation unit, since torch's headers take most of the build.
#include "kernels.h"
#include "nccl.h"

using namespace pretend;

PYBIND11_MODULE(pretend_gpu, module) {
  module.def("plug_in", [](int count, bool is_hollow, py::function note_wait) {
    hollow = is_hollow;
    on_wait = [note = note_wait.release()](std::string cause) {
      const py::gil_scoped_acquire gil;
      note(cause);
    };
    register_device(count);
    register_kernels();
  });
  module.def("exchange_device", [](int index) -> int {
    return Guard().exchangeDevice(Device(kCUDA, index < 0 ? -1 : index)).index();
  });
  module.def("on_host", on_host);
  module.def("resize_storage", resize_storage);
  module.def("launches", [] { return long(launches); });
  module.def("collectives", [] { return long(collectives); });
  py::class_<Nccl, c10d::Backend, c10::intrusive_ptr<Nccl>>(module, "Nccl")
      .def(py::init<int, int>())
      .def("connect", &Nccl::connect);
}
