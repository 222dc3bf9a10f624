// The libraries' messages tell users which option to set or which tensor to add. Each front end
// spells those in its own way, so a message asks for the words here.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "fpemu/formats/tensor.h"

namespace fpemu::advice {

// Options have the names of settings, with `_` between words. The examples are the command line's.
class Wording {
 public:
  virtual ~Wording() = default;

  // "--k-slice 128", or "--k-slice" with no values. Several values are alternatives.
  virtual std::string Option(std::string_view name,
                             const std::vector<std::string>& values) const = 0;
  // An option that takes all of these values: "--drop activations --drop kv-cache".
  virtual std::string List(std::string_view name, const std::vector<std::string>& values) const = 0;
  // An option that takes no value: "--requantize".
  virtual std::string Switch(std::string_view name) const = 0;
  // What stands between two options.
  virtual std::string_view separator() const = 0;
  // How to give the tensor `role`: "out=FILE:c", if the case holds that tensor under the name "c".
  virtual std::string Tensor(std::string_view role, std::string_view present_name) const = 0;
  // Where to find a report's complete lists: "--json".
  virtual std::string Json() const = 0;
};

// The default. Reports also keep this wording in their field `flags`, whatever the front end.
const Wording& CommandLine();
// For the whole process. A front end calls this once, before any work, and keeps `wording` alive.
void Use(const Wording& wording);
const Wording& Current();

std::string Option(std::string_view name, std::string_view value = {});
std::string Options(const Metadata& values, const Wording& wording = Current());
inline std::string Choices(std::string_view name, const std::vector<std::string>& values) {
  return Current().Option(name, values);
}
inline std::string List(std::string_view name, const std::vector<std::string>& values) {
  return Current().List(name, values);
}
inline std::string Switch(std::string_view name) { return Current().Switch(name); }
inline std::string Tensor(std::string_view role, std::string_view present_name = {}) {
  return Current().Tensor(role, present_name);
}
inline std::string Json() { return Current().Json(); }

}  // namespace fpemu::advice
