#include "calls.h"

#include <filesystem>
#include <map>
#include <sstream>

#include "fpemu/formats/error.h"
#include "front.h"

namespace fpemu::stand_in {
namespace {

// The newest version of a driver's function: "cuMemAlloc" gives cuMemAlloc_v2.
void* FrontOf(const std::string& name) {
  void* driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
  for (const char* suffix : {"_v4", "_v3", "_v2", ""}) {
    if (void* function = dlsym(driver, (name + suffix).c_str())) return function;
  }
  return nullptr;
}

void GetEntryPoint(const char* name, void** function, uint64_t /*flags*/, int* outcome) {
  *function = FrontOf(name);
  if (outcome != nullptr) *outcome = *function == nullptr ? 1 : 0;
}

void GetVersionedEntryPoint(const char* name, void** function, int /*version*/, uint64_t flags,
                            int* outcome) {
  GetEntryPoint(name, function, flags, outcome);
}

void GetProcAddress(const char* name, void** function) {
  *function = FrontOf(name);
  if (*function == nullptr) Reject(kNotFound, "the driver has no function {}", name);
}

std::vector<Row> LookupRows() {
  return {Covers<GetEntryPoint>("cudaGetDriverEntryPoint"),
          Covers<GetVersionedEntryPoint>("cudaGetDriverEntryPointByVersion cuGetProcAddress_v2"),
          Covers<GetProcAddress>("cuGetProcAddress")};
}

struct CallsByName : std::map<std::string, void*> {
  CallsByName() {
    for (const auto rows : {LookupRows, ErrorRows, DeviceRows, MemoryRows, StreamRows, ModuleRows,
                            LaunchRows, TensorMapRows}) {
      for (const Row& row : rows()) {
        std::istringstream names((std::string(row.names)));
        for (std::string name; names >> name;)
          emplace(name, name.find("cuda") != std::string::npos ? row.for_runtime : row.for_driver);
      }
    }
  }
};

void RefuseCall(const char* name, const void* caller) {
  Dl_info place = {};
  const bool is_placed = dladdr(caller, &place) != 0;
  const std::string file = std::filesystem::path(is_placed ? place.dli_fname : "").filename();
  const std::string_view own = name;
  if (own.starts_with("cublas"))
    Fail("{} calls {}, but cuBLAS has no PTX to simulate. PyTorch's products are emulated.", file,
         name);
  // Only NVIDIA's own code asks for the driver's private tables.
  if (own != "cuGetExportTable") Fail("{} calls {}, which is not covered", file, name);
  // The compilers look for the driver's cache there, and do without.
  if (file.starts_with("libnvrtc") || file.starts_with("libnvJitLink"))
    Reject(kNotFound, "the driver's private tables are not covered");
  for (const char* closed : {"libcublas", "libcudnn", "libcufft", "libcupti", "libcurand",
                             "libcusolver", "libcusparse", "libnccl"}) {
    if (file.starts_with(closed)) Fail("{} is a closed library, and cannot be simulated", file);
  }
  Fail("{} has CUDA's runtime linked statically. Build it with: nvcc -cudart shared {}", file,
       NeededFlags());
}

}  // namespace
}  // namespace fpemu::stand_in

void* fpemu_find_call(const char* name) {
  const auto& calls = fpemu::stand_in::Immortal<fpemu::stand_in::CallsByName>();
  const auto found = calls.find(name);
  return found != calls.end() ? found->second : nullptr;
}

int fpemu_refuse_call(const char* name, const void* caller) {
  using namespace fpemu::stand_in;
  const Status status = std::string_view(name).starts_with("cuda")
                            ? Enter<RefuseCall, true, void>(name, caller)
                            : Enter<RefuseCall, false, void>(name, caller);
  constexpr int kNotSupportedByCublas = 15;
  return std::string_view(name).starts_with("cublas") ? kNotSupportedByCublas : status;
}
