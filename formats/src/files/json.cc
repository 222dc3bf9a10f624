#include "files/json.h"

#include "files/containers.h"
#include "fpemu/formats/limits.h"

namespace fpemu::files {
namespace {

// Calls `visit` with the position of each character that is not part of a string.
template <typename Visit>
void OutsideStrings(std::string_view text, const Visit& visit) {
  bool in_string = false;
  for (size_t i = 0; i < text.size(); ++i) {
    if (text[i] == '"') {
      in_string = !in_string;
    } else if (!in_string) {
      visit(i);
    } else if (text[i] == '\\') {
      ++i;
    }
  }
}

// Runs ahead of the parser, so that a refusal costs no memory. Returns the number of commas in
// the outermost object.
int64_t CheckLimits(std::string_view text) {
  CheckHeaderBytes("JSON", text.size());
  int64_t depth = 0;
  int64_t values = 0;
  int64_t outer_commas = 0;
  OutsideStrings(text, [&](size_t i) {
    const char c = text[i];
    const bool opens = c == '[' || c == '{';
    depth += opens ? 1 : c == ']' || c == '}' ? -1 : 0;
    values += opens || c == ',' ? 1 : 0;
    outer_commas += depth == 1 && c == ',' ? 1 : 0;
    if (depth > kMaxNesting) Fail("its JSON is nested more than {} deep", kMaxNesting);
    if (values > kMaxHeaderValues) Fail("its JSON has more than {} values", kMaxHeaderValues);
  });
  return outer_commas;
}

constexpr std::string_view kPythonNumbers[] = {"-Infinity", "Infinity", "NaN"};

std::string Marked(std::string_view number) { return fmt::format("\"\\u0000{}\"", number); }

// Turns Python's numbers into marked strings, or back. Keys and other strings stay as they are.
std::string SwapPythonNumbers(std::string_view text, bool marks) {
  std::vector<std::pair<std::string, std::string>> swaps;
  for (const std::string_view number : kPythonNumbers) {
    auto& [from, to] = swaps.emplace_back(number, Marked(number));
    if (!marks) std::swap(from, to);
  }
  std::string swapped;
  size_t copied = 0;
  OutsideStrings(text, [&](size_t before) {
    const std::string_view rest = text.substr(before + 1);
    for (const auto& [from, to] : swaps) {
      if (rest.empty() || rest[0] != from[0] || before < copied || !rest.starts_with(from) ||
          rest.substr(from.size()).starts_with(':')) {
        continue;
      }
      swapped.append(text.substr(copied, before + 1 - copied)).append(to);
      copied = before + 1 + from.size();
    }
  });
  return swapped.append(text.substr(copied));
}

Json ParseObject(std::string_view text) {
  try {
    Json json = Json::parse(text);
    if (!json.is_object()) Fail("its JSON is not an object");
    return json;
  } catch (const Json::exception& error) {
    std::string_view message = error.what();
    message = message.substr(0, message.find("; last read"));
    const auto* place = dynamic_cast<const Json::parse_error*>(&error);
    if (place != nullptr && place->byte > text.size()) {
      Fail(
          "its JSON is truncated or empty: it ends before its last }}. Copy or download it again.");
    }
    Fail(
        "its JSON is broken: {}. It must be UTF-8, not UTF-16 or a Windows code page, with no "
        "comments and no comma before a closing bracket.",
        message.substr(message.find("] ") + 2, 200));
  }
}

}  // namespace

Json ParseJsonHeader(std::string_view text) {
  CheckTensorCount(CheckLimits(text));  // one entry may be the metadata
  return ParseObject(text);
}

Json ReadJsonFile(const std::filesystem::path& path) {
  const Bytes file = MapFile(path);
  return About(path.string(), [&] {
    CheckLimits(file.text());
    return ParseObject(SwapPythonNumbers(file.text(), true));
  });
}

std::string FormatJson(const Json& json) {
  return json.dump(2, ' ', false, Json::error_handler_t::replace) + "\n";
}

std::string FormatJsonFile(const Json& json) { return SwapPythonNumbers(FormatJson(json), false); }

}  // namespace fpemu::files
