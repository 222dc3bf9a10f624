// A program's kernels and variables. A module is read when it is first needed: PyTorch registers
// thousands that are never used.
#pragma once

#include <functional>
#include <map>
#include <optional>

#include "fpemu/sim/simulator.h"

namespace fpemu::stand_in {

class LoadedModule;

struct Function {
  const sim::Kernel& kernel();
  // As in the source, without parameters or template arguments.
  std::string ShortName() const;

  LoadedModule* module = nullptr;
  std::string name;
  std::optional<int64_t> most_dynamic_shared;  // if the program has set it
  bool allows_large_clusters = false;
  std::optional<sim::Kernel> decoded;
};

class LoadedModule {
 public:
  explicit LoadedModule(std::function<std::string()> read_ptx) : read_ptx_(std::move(read_ptx)) {}

  const sim::Module& ptx();
  // Those of `.global` and `.const`, by name.
  const std::map<std::string, std::span<uint8_t>>& variables();
  Function& FunctionCalled(const std::string& name);

  // Where the host keeps the address of each managed variable.
  std::map<std::string, void**> managed;

 private:
  std::function<std::string()> read_ptx_;
  std::optional<sim::Module> ptx_;
  std::map<std::string, std::span<uint8_t>> variables_;
  std::map<std::string, Function> functions_;
};

// A program names a kernel by the address of its host function or of its Function.
void NameFunction(const void* handle, LoadedModule& module, const char* name);
Function& FunctionOf(const void* handle);
// The same for a variable, by the address of its twin on the host.
void NameVariable(const void* symbol, LoadedModule& module, const char* name);
std::span<uint8_t> VariableOf(const void* symbol);

}  // namespace fpemu::stand_in
