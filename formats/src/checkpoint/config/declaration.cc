#include "checkpoint/config/declaration.h"

#include <fnmatch.h>

#include <algorithm>
#include <cmath>
#include <regex>

#include "checkpoint/architecture.h"
#include "files/mapped_file.h"
#include "fpemu/formats/limits.h"
#include "wording.h"

namespace fpemu::checkpoint {
namespace {

// Compiling and matching a regular expression both recurse, so its length must be bounded.
constexpr size_t kLongestRegex = 8 * kMaxNameBytes;

// Python writes the ends of the text as \A and \Z. Otherwise its syntax is ECMAScript's, or fails.
std::string InEcmaScript(const std::string& python) {
  std::string text;
  for (size_t i = 0; i < python.size(); ++i) {
    const std::string piece = python.substr(i, python[i] == '\\' ? 2 : 1);
    i += piece.size() - 1;
    text += piece == "\\A" ? "^" : piece == "\\Z" ? "$" : piece;
  }
  return text;
}

// Backtracking is fast on the usual patterns, but takes for ever on one such as (.*)*x.
std::regex::flag_type EngineFor([[maybe_unused]] const std::string& text) {
#ifdef __GLIBCXX__
  const auto has = [&](const char* piece) { return text.find(piece) != std::string::npos; };
  const auto repeats = std::ranges::count_if(text, [](char c) { return c == '*' || c == '+'; });
  if (has(")*") || has(")+") || has("{") || has("**") || repeats > 3 ||
      std::ranges::count(text, '?') + std::ranges::count(text, '(') > 16) {
    return std::regex_constants::__polynomial;
  }
#endif
  return {};
}

std::regex CompiledRegex(const std::string& text) {
  if (text.size() > kLongestRegex) Fail("a regular expression is over {} bytes", kLongestRegex);
  try {
    return std::regex(InEcmaScript(text),
                      std::regex::ECMAScript | std::regex::nosubs | EngineFor(text));
  } catch (const std::regex_error&) {
    Fail("fpemu cannot read the regular expression {}", files::Quoted(text));
  }
}

}  // namespace

void LayerPatterns::Add(Match how, const std::string& text, size_t number) {
  const bool literal = text.find_first_of("*?[") == std::string::npos;
  if (how == Match::kClass) {
    classes_.emplace(text, number);
  } else if (how == Match::kRegex) {
    tests_.emplace_back(
        [regex = CompiledRegex(text)](const std::string& layer) {
          return std::regex_search(layer, regex, std::regex_constants::match_continuous);
        },
        number);
  } else if (how == Match::kName || literal) {
    (how == Match::kModule ? modules_ : names_).emplace(text, number);
  } else {
    tests_.emplace_back(
        [text, below = how == Match::kModule ? text + ".*" : ""](const std::string& layer) {
          return fnmatch(text.c_str(), layer.c_str(), 0) == 0 ||
                 fnmatch(below.c_str(), layer.c_str(), 0) == 0;
        },
        number);
  }
}

std::vector<size_t> LayerPatterns::FindByOwnName(const std::string& layer) const {
  if (const auto found = names_.find(layer); found != names_.end()) return {found->second};
  for (std::string_view module = layer; !modules_.empty() && !module.empty();
       module = ParentOf(module)) {
    size_t start = 0;
    do {
      const auto found = modules_.find(module.substr(start));
      if (found != modules_.end()) return {found->second};
      start = module.find('.', start) + 1;
    } while (start != 0);
  }
  std::vector<size_t> numbers;
  for (const auto& [test, number] : tests_) {
    if (test(layer)) numbers.push_back(number);
  }
  return numbers;
}

std::vector<size_t> LayerPatterns::Find(const std::string& layer,
                                        std::string_view module_class) const {
  for (const std::string& name : LoadedNames(layer)) {
    std::vector<size_t> numbers = FindByOwnName(name);
    if (!numbers.empty()) return numbers;
  }
  for (const std::string_view name : {module_class, std::string_view("*")}) {
    if (const auto found = classes_.find(name); found != classes_.end()) return {found->second};
  }
  return {};
}

void Declaration::Target(Match how, const std::vector<std::string>& patterns,
                         const LayerRule& rule) {
  for (const std::string& pattern : patterns) targets.Add(how, pattern, rules.size());
  rules.push_back(rule);
}

const LayerRule* Declaration::RuleFor(const std::string& layer,
                                      std::string_view module_class) const {
  if (!ignored.Find(layer, module_class).empty()) return nullptr;
  const std::vector<size_t> numbers = targets.Find(layer, module_class);
  if (numbers.empty()) return nullptr;
  // Which of several patterns wins depends on their order in the file, which is not kept.
  static const LayerRule kAmbiguous{.activations_known = false};
  const LayerRule& first = rules[numbers[0]];
  const bool agree = std::ranges::all_of(numbers, [&](size_t number) {
    return rules[number].weights == first.weights && rules[number].activations == first.activations;
  });
  return agree || convention->name != "quark" ? &first : &kAmbiguous;
}

void Declaration::NotUnderstood(const std::string& name, const std::string& what) {
  if (std::ranges::count(unknowns, name, &Unknown::name) == 0)
    unknowns.push_back({name, fmt::format("{:.300} in {}", what, file)});
}

void Declaration::Flaw(const std::string& text, bool repairable) {
  flaws.push_back({"config-mismatch", fmt::format("{}: {:.300}", file, text), repairable});
}

void Declaration::KnowKeys(const files::Json& object,
                           std::initializer_list<std::string_view> known) {
  constexpr size_t kMostUnknowns = 100;
  if (!object.is_object()) return;
  for (auto entry = object.begin(); entry != object.end(); ++entry) {
    if (entry->empty() || std::ranges::count(known, entry.key()) > 0) continue;
    if (unknowns.size() > kMostUnknowns) Fail("it has over {} unknown keys", kMostUnknowns);
    NotUnderstood(entry.key(), "the key " + files::Quoted(entry.key()));
  }
}

const files::Json& At(const files::Json& json, std::initializer_list<const char*> keys) {
  static const files::Json kNull;
  const files::Json* value = &json;
  for (const char* key : keys) value = value->contains(key) ? &value->at(key) : &kNull;
  return *value;
}

std::string NameIn(const files::Json& json) {
  return json.is_string() ? CanonicalName(json.get<std::string>()) : "";
}

std::vector<std::string> StringsIn(const files::Json& json) {
  if (json.is_null()) return {};
  const auto is_string = [](const files::Json& item) { return item.is_string(); };
  if (!json.is_array() || !std::all_of(json.begin(), json.end(), is_string))
    Fail("{:.60} is not a list of names", json.dump());
  return json.get<std::vector<std::string>>();
}

int64_t SizeIn(const files::Json& json) {
  const double size = json.is_number() ? json.get<double>() : 0;
  return size >= 1 && size <= 0x1p31 && size == std::floor(size) ? static_cast<int64_t>(size) : 0;
}

}  // namespace fpemu::checkpoint
