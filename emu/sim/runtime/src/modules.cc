#include "modules.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <cstring>
#include <unordered_map>

#include "allocations.h"
#include "fpemu/formats/error.h"
#include "session.h"

namespace fpemu::stand_in {
namespace {

struct Handles {
  using Named = std::unordered_map<const void*, std::pair<LoadedModule*, const char*>>;
  Named functions;
  Named variables;
};

// A mangled name starts with the parts of the plain one, each after its length: "_ZN3top4gemmIfEE"
// gives "top::gemm". The C++ library's demangler gives up on names as long as CUTLASS's.
std::string PlainName(std::string_view name) {
  const size_t start = name.find_first_not_of("NL", 2);
  if (!name.starts_with("_Z") || start == std::string_view::npos) return std::string(name);
  std::vector<std::string_view> parts;
  for (std::string_view rest = name.substr(start); parts.empty() || name[2] == 'N';) {
    size_t length = 0;
    rest.remove_prefix(std::from_chars(rest.data(), rest.data() + rest.size(), length).ptr -
                       rest.data());
    if (length == 0 || length > rest.size()) break;
    if (!rest.starts_with("_GLOBAL__N") && !rest.starts_with("_INTERNAL_"))
      parts.push_back(rest.substr(0, length));
    rest.remove_prefix(length);
  }
  return parts.empty() ? std::string(name) : fmt::format("{}", fmt::join(parts, "::"));
}

}  // namespace

const sim::Kernel& Function::kernel() {
  const sim::Module& ptx = module->ptx();
  try {
    return decoded ? *decoded : decoded.emplace(ptx, name, TheCard().capability);
  } catch (const Error& error) {
    Fail("{}: {}", ShortName(), error.what());
  }
}

std::string Function::ShortName() const { return PlainName(name); }

const sim::Module& LoadedModule::ptx() {
  if (ptx_) return *ptx_;
  sim::Module module(read_ptx_());
  for (const sim::Variable& own : module.variables()) {
    if (own.space != sim::Variable::Space::kGlobal && own.space != sim::Variable::Space::kConstant)
      continue;
    const std::span<uint8_t> bytes = Allocate(own.size, MemoryKind::kDevice, PlainName(own.name));
    std::ranges::copy(own.initial, bytes.begin());
    variables_[own.name] = bytes;
    module.addresses[own.name] = reinterpret_cast<uintptr_t>(bytes.data());
  }
  for (const sim::Variable& own : module.variables()) {
    for (const sim::Variable::Pointer& pointer : own.pointers) {
      // A function has no address here, and a call through a pointer is refused.
      if (!variables_.contains(own.name) || !variables_.contains(pointer.target)) continue;
      const uint64_t value = (module.addresses[pointer.target] + pointer.addend) >> pointer.shift;
      std::memcpy(&variables_[own.name][pointer.offset], &value, pointer.size);
    }
  }
  return ptx_.emplace(std::move(module));
}

const std::map<std::string, std::span<uint8_t>>& LoadedModule::variables() {
  ptx();
  return variables_;
}

Function& LoadedModule::FunctionCalled(const std::string& name) {
  Function& function = functions_.try_emplace(name, Function{this, name}).first->second;
  NameFunction(&function, *this, function.name.c_str());
  return function;
}

void NameFunction(const void* handle, LoadedModule& module, const char* name) {
  Immortal<Handles>().functions[handle] = {&module, name};
}

Function& FunctionOf(const void* handle) {
  const Handles::Named& all = Immortal<Handles>().functions;
  if (!all.contains(handle)) Reject(kInvalidFunction, "{} is no kernel", handle);
  const auto [module, name] = all.at(handle);
  return module->FunctionCalled(name);
}

void NameVariable(const void* symbol, LoadedModule& module, const char* name) {
  Immortal<Handles>().variables[symbol] = {&module, name};
}

std::span<uint8_t> VariableOf(const void* symbol) {
  const Handles::Named& all = Immortal<Handles>().variables;
  if (!all.contains(symbol)) Reject(kInvalidSymbol, "{} is no variable of a module", symbol);
  const auto [module, name] = all.at(symbol);
  if (!module->variables().contains(name)) Reject(kInvalidSymbol, "the PTX has no {}", name);
  return module->variables().at(name);
}

}  // namespace fpemu::stand_in
