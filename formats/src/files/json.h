#pragma once

#include <filesystem>
#include <nlohmann/json.hpp>
#include <string_view>

namespace fpemu::files {

using Json = nlohmann::json;

// Parses an object with an entry for each tensor, within the limits of limits.h.
Json ParseJsonHeader(std::string_view text);

std::string FormatJson(const Json& json);

// A configuration file. Python's NaN and Infinity are held as marked strings, which FormatJsonFile
// turns back.
Json ReadJsonFile(const std::filesystem::path& path);
std::string FormatJsonFile(const Json& json);

}  // namespace fpemu::files
