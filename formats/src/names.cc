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

std::string CanonicalName(std::string_view name) {
  constexpr std::string_view kBlanks = " \t\r\n";
  name.remove_prefix(std::min(name.find_first_not_of(kBlanks), name.size()));
  std::string canonical(name.substr(0, name.find_last_not_of(kBlanks) + 1));
  for (char& c : canonical) {
    c = c == '-' ? '_' : static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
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
