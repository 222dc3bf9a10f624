#include "fpemu/sim/simulator.h"

#include <fmt/core.h>

#include <algorithm>
#include <chrono>
#include <cstdio>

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
  using Timer = std::chrono::steady_clock;
  constexpr auto kBetweenLines = std::chrono::seconds(10);
  Timer::time_point last = Timer::now();
  return kernel.Run(launch, [&, check = Interruptible()](std::string_view name, double done) {
    check(name, done);
    if (Timer::now() - last < kBetweenLines) return;
    last = Timer::now();
    fmt::print(stderr, "fpemu: simulating {}: {:.0f}%\n", name, 100 * done);
  });
}

}  // namespace

void BindSimulator(nb::module_& module) {
  using namespace sim;
  module.def("capability_of", CapabilityOf);
  module.def("shared_limit", SharedLimit);
  nb::class_<Launch>(module, "Launch")
      .def(nb::init<>())
      .def_rw("grid", &Launch::grid)
      .def_rw("block", &Launch::block)
      .def_rw("cluster", &Launch::cluster)
      .def_rw("shared_bytes", &Launch::shared_bytes)
      .def_rw("most_instructions", &Launch::most_instructions)
      .def("add_buffer",
           [](Launch& self, std::string name, uintptr_t data, size_t size) {
             return self.AddBuffer(std::move(name), {reinterpret_cast<uint8_t*>(data),
                                                     size});  // NOLINT(performance-no-int-to-ptr)
           })
      .def("add_parameter",
           [](Launch& self, const nb::bytes& bytes) {
             self.AddParameter({static_cast<const uint8_t*>(bytes.data()), bytes.size()});
           })
      .def("add_tensor_map", AddTensorMap);
  nb::class_<Fault>(module, "Fault")
      .def_ro("id", &Fault::id)
      .def_ro("text", &Fault::text)
      .def_ro("file", &Fault::file)
      .def_ro("line", &Fault::line)
      .def_ro("block", &Fault::block)
      .def_ro("thread", &Fault::thread)
      .def("__str__", [](const Fault& self) { return ToText(self); });
  nb::class_<Outcome>(module, "Simulation")
      .def_ro("instructions", &Outcome::instructions)
      .def_ro("fault", &Outcome::fault);
  nb::class_<Kernel>(module, "PtxKernel")
      .def(nb::init<std::string_view, std::string_view, int, bool>())
      .def_prop_ro("uses_tensor_memory", &Kernel::uses_tensor_memory)
      .def("run", Simulate, Work());
}

}  // namespace fpemu::python
