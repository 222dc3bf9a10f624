#include "fpemu/formats/names.h"

#include <algorithm>
#include <cctype>
#include <numeric>

#include "fpemu/formats/error.h"

namespace fpemu {
namespace {

size_t EditDistance(std::string_view a, std::string_view b) {
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : a) {
    size_t diagonal = row[0]++;
    for (size_t j = 1; j <= b.size(); ++j) {
      const size_t replaced = diagonal + (letter == b[j - 1] ? 0 : 1);
      diagonal = std::exchange(row[j], std::min({replaced, row[j] + 1, row[j - 1] + 1}));
    }
  }
  return row.back();
}

}  // namespace

std::string_view Trimmed(std::string_view text) {
  constexpr std::string_view kBlanks = " \t\r\n";
  text.remove_prefix(std::min(text.find_first_not_of(kBlanks), text.size()));
  return text.substr(0, text.find_last_not_of(kBlanks) + 1);
}

std::string CanonicalName(std::string_view name) {
  std::string canonical(Trimmed(name));
  for (char& c : canonical) {
    c = c == '-' ? '_' : static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  }
  return canonical;
}

std::string CanonicalTypeName(std::string_view name) {
  // clang-format off
  constexpr std::pair<std::string_view, std::string_view> kOthers[] = {
      {"float64", "f64"}, {"float32", "f32"}, {"fp32", "f32"}, {"bfloat16", "bf16"},
      {"float16", "f16"}, {"fp16", "f16"}, {"half", "f16"}, {"uint8", "u8"},
      {"float8_e4m3fn", "e4m3"}, {"float8_e4m3fnuz", "e4m3fnuz"}, {"float8_e5m2", "e5m2"},
      {"float8_e5m2fnuz", "e5m2fnuz"}, {"float8_e8m0fnu", "e8m0"},
      {"fp4", "e2m1"}, {"float4_e2m1fn", "e2m1"}};
  // clang-format on
  std::string canonical = CanonicalName(name);
  const std::string bare = canonical.substr(canonical.starts_with("torch.") ? 6 : 0);
  for (const auto& [theirs, ours] : kOthers) {
    if (bare == theirs) return std::string(ours);
  }
  return canonical;
}

std::string ListNames(const std::vector<std::string>& names, std::string_view last) {
  std::string text;
  for (size_t i = 0; i < names.size(); ++i) {
    if (i > 0) text += i + 1 < names.size() ? ", " : fmt::format(" {} ", last);
    text += names[i];
  }
  return text;
}

void FailUnknownName(std::string_view what, std::string_view name,
                     const std::vector<std::string>& known) {
  constexpr size_t kLongestName = 80;
  name = name.substr(0, kLongestName);
  const std::string typed = CanonicalName(name);
  std::string guess;
  size_t nearest = typed.size() / 3 + 1;
  for (const std::string& candidate : known) {
    const size_t distance = EditDistance(typed, candidate);
    if (distance < nearest) {
      nearest = distance;
      guess = fmt::format(" Did you mean {}?", candidate);
    }
  }
  Fail("unknown {} \"{}\".{} Choose from {}.", what, name, guess, ListNames(known));
}

}  // namespace fpemu
