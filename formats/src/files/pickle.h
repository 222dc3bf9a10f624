// Reads a pickle as data. A call is recorded with its arguments and never made.
#pragma once

#include <cstdint>
#include <deque>
#include <string_view>
#include <vector>

namespace fpemu::files {

struct PickleValue {
  enum class Type : uint8_t {
    kNull,
    kBool,
    kInteger,
    kFloat,       // `integer` has its bits
    kText,        // also bytes
    kSequence,    // tuple, list or set
    kDictionary,  // `items` has keys and values in turn
    kGlobal,      // `items` has the module and the name
    kCall,        // `items` has the function and its arguments, then any keys and values set later
    kPersistent,  // `items` has the identifier
  };

  Type type = Type::kNull;
  int64_t integer = 0;
  std::string_view text;
  std::vector<const PickleValue*> items;
};

// Values refer to each other, perhaps in cycles, and to the bytes of the pickle.
class Pickle {
 public:
  explicit Pickle(std::string_view bytes);
  Pickle(const Pickle&) = delete;
  Pickle& operator=(const Pickle&) = delete;

  const PickleValue& root() const { return *root_; }

 private:
  std::deque<PickleValue> values_;
  const PickleValue* root_;
};

}  // namespace fpemu::files
