// Modules: those that nvcc's start-up code registers, and those that a program loads.
#include <dlfcn.h>

#include <algorithm>
#include <filesystem>
#include <fstream>

#include "calls.h"
#include "images.h"
#include "modules.h"

namespace fpemu::stand_in {
namespace {

LoadedModule* RegisterFatBinary(const void* image) {
  return new LoadedModule([image] {
    Dl_info place = {};
    dladdr(image, &place);
    return PtxOfImage(image, std::filesystem::path(place.dli_fname).filename().string());
  });
}

void RegisterFunction(LoadedModule* module, const void* host_function, const char* name) {
  NameFunction(host_function, *module, name);
}

void RegisterVariable(LoadedModule* module, const void* symbol, const char* name) {
  NameVariable(symbol, *module, name);
}

void RegisterManagedVariable(LoadedModule* module, void** address, const char* name) {
  module->managed[name] = address;
}

void PlaceManagedVariables(LoadedModule* module) {
  for (const auto& [name, address] : module->managed) {
    const auto own = module->variables().find(name);
    if (own == module->variables().end()) continue;
    *address = own->second.data();
    NameVariable(*address, *module, name.c_str());
  }
}

// The host is about to touch a managed variable. Returns whether it may.
bool InitializeModule(LoadedModule* module) {
  return Enter<PlaceManagedVariables, true, void>(module) == kSuccess;
}

void LoadPtx(LoadedModule** module, const std::string& ptx) {
  *module = new LoadedModule([ptx] { return ptx; });
  (*module)->ptx();
}

void LoadData(LoadedModule** module, const void* image) {
  if (image == nullptr) Reject(kInvalidValue, "there is no image to load");
  LoadPtx(module, PtxOfImage(image, "a module that the program loads"));
}

void LoadFile(LoadedModule** module, const char* path) {
  std::ifstream file(path, std::ios::binary);
  if (!file) Reject(kFileNotFound, "cannot read {}", path);
  const std::string image(std::istreambuf_iterator<char>(file), {});
  LoadPtx(module, PtxOfImage(image.data(), path, image.size()));
}

void GetFunction(Function** function, LoadedModule* module, const char* name) {
  if (std::ranges::count(module->ptx().KernelNames(), name) == 0)
    Reject(kNotFound, "the module has no kernel {}", name);
  *function = &module->FunctionCalled(name);
}

void GetFunctionOfHandle(Function** function, const void* handle) {
  *function = &FunctionOf(handle);
}
void GetKernelName(const char** name, const void* handle) {
  *name = FunctionOf(handle).name.c_str();
}

void CountFunctions(unsigned* count, LoadedModule* module) {
  *count = module->ptx().KernelNames().size();
}

void ListFunctions(Function** functions, unsigned room, LoadedModule* module) {
  const std::vector<std::string> names = module->ptx().KernelNames();
  for (size_t i = 0; i < names.size() && i < room; ++i)
    functions[i] = &module->FunctionCalled(names[i]);
}

void GetModuleOfLibrary(LoadedModule** module, LoadedModule* library) { *module = library; }

void GetGlobal(void** address, size_t* size, LoadedModule* module, const char* name) {
  const auto own = module->variables().find(name);
  if (own == module->variables().end()) Reject(kNotFound, "the module has no variable {}", name);
  if (address != nullptr) *address = own->second.data();
  if (size != nullptr) *size = own->second.size();
}

}  // namespace

std::vector<Row> ModuleRows() {
  constexpr int kLazyLoading = 2;
  return {
      Covers<RegisterFatBinary>("__cudaRegisterFatBinary"),
      Covers<RegisterFunction>("__cudaRegisterFunction"),
      Covers<RegisterVariable>("__cudaRegisterVar"),
      Covers<RegisterManagedVariable>("__cudaRegisterManagedVar"),
      Covers<InitializeModule>("__cudaInitModule"),
      Covers<LoadData>("cuModuleLoadData cuModuleLoadDataEx cuModuleLoadFatBinary "
                       "cuLibraryLoadData cudaLibraryLoadData"),
      Covers<LoadFile>("cuModuleLoad cuLibraryLoadFromFile cudaLibraryLoadFromFile"),
      Covers<GetFunction>("cuModuleGetFunction cuLibraryGetKernel cudaLibraryGetKernel"),
      Covers<GetFunctionOfHandle>(
          "__cudaGetKernel cudaGetKernel cudaGetFuncBySymbol cuKernelGetFunction"),
      Covers<GetKernelName>("cudaFuncGetName cuFuncGetName cuKernelGetName"),
      Covers<CountFunctions>(
          "cuModuleGetFunctionCount cuLibraryGetKernelCount cudaLibraryGetKernelCount"),
      Covers<ListFunctions>(
          "cuModuleEnumerateFunctions cuLibraryEnumerateKernels cudaLibraryEnumerateKernels"),
      Covers<GetModuleOfLibrary>("cuLibraryGetModule"),
      Covers<GetGlobal>("cuModuleGetGlobal_v2 cuLibraryGetGlobal cudaLibraryGetGlobal"),
      Covers<Answer<kLazyLoading>>("cuModuleGetLoadingMode"),
      Covers<Succeed>("__cudaRegisterFatBinaryEnd __cudaUnregisterFatBinary __cudaRegisterHostVar "
                      "cuModuleUnload cuLibraryUnload cudaLibraryUnload cuFuncLoad")};
}

}  // namespace fpemu::stand_in
