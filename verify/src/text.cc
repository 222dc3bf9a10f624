#include "text.h"

#include <fmt/format.h>

#include "fpemu/formats/names.h"

namespace fpemu {

std::string Grouped(int64_t count) { return fmt::to_string(fmt::group_digits(count)); }

std::string Percent(double share) {
  const double percent = 100 * share;
  if (percent > 99.99 && percent < 100) return "over 99.99%";
  if (percent > 99 && percent < 100) return fmt::format("{:.2f}%", percent);
  return percent >= 10 ? fmt::format("{:.0f}%", percent) : fmt::format("{:.2g}%", percent);
}

std::string Runs(const std::vector<int64_t>& indices) {
  constexpr size_t kMostRuns = 5;
  std::vector<std::string> runs;
  for (size_t first = 0, last = 0; first < indices.size(); first = ++last) {
    if (runs.size() == kMostRuns) {
      runs.push_back(Grouped(static_cast<int64_t>(indices.size() - first)) + " more");
      break;
    }
    while (last + 1 < indices.size() && indices[last + 1] == indices[last] + 1) ++last;
    runs.push_back(first == last ? std::to_string(indices[first])
                                 : fmt::format("{}-{}", indices[first], indices[last]));
  }
  return ListNames(runs, "and");
}

std::string Printable(const std::string& text) {
  std::string result;
  for (const char c : text) {
    const auto byte = static_cast<unsigned char>(c);
    result += byte < 0x20 || byte == 0x7F ? fmt::format("\\x{:02x}", byte) : std::string(1, c);
  }
  return result;
}

}  // namespace fpemu
