#include "json.h"

#include "fpemu/formats/limits.h"
#include "mapped_file.h"

namespace fpemu {
namespace {

// Runs ahead of the parser, so that a refusal costs no memory.
void CheckLimits(std::string_view text) {
  if (std::ssize(text) > kMaxHeaderBytes) {
    Fail("its JSON has {} bytes; the limit is {}", text.size(), kMaxHeaderBytes);
  }
  int64_t depth = 0;
  int64_t values = 0;
  bool in_string = false;
  for (size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    if (c == '"') in_string = !in_string;
    if (in_string) {
      i += c == '\\' ? 1 : 0;
      continue;
    }
    const bool opens = c == '[' || c == '{';
    depth += opens ? 1 : c == ']' || c == '}' ? -1 : 0;
    values += opens || c == ',' ? 1 : 0;
    if (depth > kMaxNesting) Fail("its JSON is nested more than {} deep", kMaxNesting);
    if (values > kMaxHeaderValues) Fail("its JSON has more than {} values", kMaxHeaderValues);
  }
}

}  // namespace

Json ParseJsonObject(std::string_view text) {
  CheckLimits(text);
  try {
    Json json = Json::parse(text);
    if (!json.is_object()) Fail("its JSON is not an object");
    return json;
  } catch (const Json::exception& error) {
    const std::string_view message = error.what();
    Fail("its JSON is broken: {:.200}", message.substr(message.find("] ") + 2));
  }
}

Json ReadJsonFile(const std::filesystem::path& path) {
  const Bytes file = MapFile(path);
  return About(path.string(), [&] { return ParseJsonObject(file.text()); });
}

}  // namespace fpemu
