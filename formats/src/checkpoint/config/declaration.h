// What a library's configuration says about a model's quantization, in no library's words.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "files/json.h"
#include "fpemu/formats/checkpoint.h"

namespace fpemu::checkpoint {

// The two names that ConversionOptions::drop always takes.
inline const std::string kActivations = "activations";
inline const std::string kKvCache = "kv-cache";

// The ways in which configurations name layers.
enum class Match : uint8_t {
  kName,
  kGlob,
  kModule,  // a glob for the layer or a module around it, with or without the parts in front
  kRegex,   // from the start of the name, as Python's re.match
  kClass,   // "Linear", "Embedding", or "*" for any
};

// Patterns for layers, each with a number.
class LayerPatterns {
 public:
  void Add(Match how, const std::string& text, size_t number = 0);
  // The numbers of the most specific patterns that match: by name, else by glob or regular
  // expression, else by class. The layer is also tried under the names that loaders give it.
  std::vector<size_t> Find(const std::string& layer, std::string_view module_class) const;

 private:
  std::vector<size_t> FindByOwnName(const std::string& layer) const;

  std::map<std::string, size_t, std::less<>> names_, modules_, classes_;
  std::vector<std::pair<std::function<bool(const std::string&)>, size_t>> tests_;
};

struct LayerRule {
  std::optional<Scheme> weights;  // none: a scheme that fpemu does not know, or any scheme
  std::optional<Scheme> activations;
  bool activations_known = true;
  bool transformed = false;  // the layer may have Transforms
};

struct Declaration {
  std::string file;
  const Convention* convention = nullptr;  // none: fpemu does not know the method
  std::vector<LayerRule> rules;            // empty: the configuration says nothing about layers
  LayerPatterns targets;                   // to the index of a rule
  LayerPatterns ignored;
  std::optional<Scheme> kv_cache;
  std::vector<Unknown> unknowns;
  std::vector<Defect> flaws;

  // Adds a rule for the layers that the patterns match.
  void Target(Match how, const std::vector<std::string>& patterns, const LayerRule& rule);
  // Null if the layer is to stay in floats.
  const LayerRule* RuleFor(const std::string& layer, std::string_view module_class) const;

  void NotUnderstood(const std::string& name, const std::string& what);
  void Flaw(const std::string& text, bool repairable = false);
  // Any other key of `object` that has a value is not understood.
  void KnowKeys(const files::Json& object, std::initializer_list<std::string_view> known);
};

// Null where a key is missing.
const files::Json& At(const files::Json& json, std::initializer_list<const char*> keys);
// In lower case, with `_` for `-`. Empty for anything but a string.
std::string NameIn(const files::Json& json);
// A list of strings, or null.
std::vector<std::string> StringsIn(const files::Json& json);
// A whole number from 1 up to 2^31, or else 0.
int64_t SizeIn(const files::Json& json);

}  // namespace fpemu::checkpoint
