#include "json.h"

#include <iconv.h>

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

std::string FromUtf16(std::string text) {
  std::string converted(2 * text.size(), '\0');
  char* from = text.data();
  char* to = converted.data();
  size_t unread = text.size();
  size_t room = converted.size();
  iconv_t converter = iconv_open("UTF-8", "UTF-16");
  iconv(converter, &from, &unread, &to, &room);
  iconv_close(converter);
  converted.resize(converted.size() - room);
  return converted;
}

constexpr std::string_view kPythonNumbers[] = {"-Infinity", "Infinity", "NaN"};

std::string Marked(std::string_view number) { return fmt::format("\"\\u0000{}\"", number); }

std::string MarkPythonNumbers(std::string_view text) {
  std::string marked;
  for (bool in_string = false; !text.empty();) {
    const auto* number = std::ranges::find_if(kPythonNumbers, [&](std::string_view word) {
      return !in_string && text.starts_with(word);
    });
    const bool found = number != std::end(kPythonNumbers);
    const std::string_view token = found ? *number : text.substr(0, text[0] == '\\' ? 2 : 1);
    in_string ^= token == "\"";
    marked += found ? Marked(token) : std::string(token);
    text.remove_prefix(token.size());
  }
  return marked;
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
  return About(path.string(), [&] {
    CheckLimits(file.text());
    std::string text(file.text());
    if (text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF")) text = FromUtf16(text);
    return ParseJsonObject(MarkPythonNumbers(text));
  });
}

std::string FormatJsonFile(const Json& json) {
  std::string text = json.dump(2, ' ', false, Json::error_handler_t::replace) + "\n";
  for (const std::string_view number : kPythonNumbers) {
    const std::string marked = Marked(number);
    for (size_t i = text.find(marked); i != std::string::npos; i = text.find(marked, i)) {
      text.replace(i, marked.size(), number);
    }
  }
  return text;
}

}  // namespace fpemu
