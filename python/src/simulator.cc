#include "fpemu/sim/simulator.h"

#include <algorithm>

#include "binding.h"
#include "fpemu/formats/error.h"

namespace fpemu::python {
namespace {

// The innermost dimension comes first, and `strides` has none for it.
void AddTensorMap(sim::Launch& launch, uint64_t address, const std::vector<uint32_t>& sizes,
                  const std::vector<uint64_t>& strides, const std::vector<uint32_t>& box,
                  uint32_t type, uint32_t swizzle, bool fills_nan) {
  if (sizes.size() > sim::TensorMap::kMostDimensions || box.size() != sizes.size() ||
      strides.size() + 1 != sizes.size())
    Fail("a tensor descriptor has 1 to {} dimensions, and a block of as many",
         sim::TensorMap::kMostDimensions);
  sim::TensorMap map = {.address = address,
                        .last_dimension = static_cast<uint32_t>(strides.size()),
                        .type = type,
                        .swizzle = swizzle,
                        .fills_nan = fills_nan};
  std::ranges::copy(sizes, map.sizes.begin());
  std::ranges::copy(strides, map.strides.begin());
  std::ranges::copy(box, map.box.begin());
  launch.AddParameter(map);
}

sim::Outcome Simulate(const sim::Kernel& kernel, const sim::Launch& launch) {
  return kernel.Run(launch, sim::WithProgressLines(Interruptible()));
}

}  // namespace

void BindSimulator(nb::module_& module) {
  module.def("capability_of", sim::CapabilityOf);
  module.def("shared_limit", sim::SharedLimit);
  nb::class_<sim::Launch>(module, "Launch")
      .def(nb::init<>())
      .def_rw("grid", &sim::Launch::grid)
      .def_rw("block", &sim::Launch::block)
      .def_rw("cluster", &sim::Launch::cluster)
      .def_rw("shared_bytes", &sim::Launch::shared_bytes)
      .def_rw("resident_blocks", &sim::Launch::resident_blocks)
      .def_rw("most_instructions", &sim::Launch::most_instructions)
      .def("add_buffer",
           [](sim::Launch& self, std::string name, uintptr_t data, size_t size) {
             auto* bytes = reinterpret_cast<uint8_t*>(data);  // NOLINT(performance-no-int-to-ptr)
             return self.AddBuffer(std::move(name), {bytes, size});
           })
      .def("add_parameter",
           [](sim::Launch& self, const nb::bytes& bytes) {
             self.AddParameter({static_cast<const uint8_t*>(bytes.data()), bytes.size()});
           })
      .def("add_tensor_map", AddTensorMap);
  nb::class_<sim::Fault>(module, "Fault")
      .def_ro("id", &sim::Fault::id)
      .def_ro("text", &sim::Fault::text)
      .def_ro("file", &sim::Fault::file)
      .def_ro("line", &sim::Fault::line)
      .def_ro("block", &sim::Fault::block)
      .def_ro("thread", &sim::Fault::thread)
      .def("__str__", [](const sim::Fault& self) { return ToText(self); });
  nb::class_<sim::Outcome>(module, "Simulation")
      .def_ro("instructions", &sim::Outcome::instructions)
      .def_ro("fault", &sim::Outcome::fault)
      .def_prop_ro("printed", [](const sim::Outcome& self) {
        return nb::bytes(self.printed.data(), self.printed.size());
      });
  nb::class_<sim::Kernel>(module, "PtxKernel")
      .def(nb::init<std::string_view, std::string_view, int, bool>())
      .def_prop_ro("uses_tensor_memory", &sim::Kernel::uses_tensor_memory)
      .def("run", Simulate, Work());
}

}  // namespace fpemu::python
