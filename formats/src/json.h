#pragma once

#include <filesystem>
#include <nlohmann/json.hpp>
#include <string_view>

namespace fpemu {

using Json = nlohmann::json;

// Parses an object, within the limits of limits.h.
Json ParseJsonObject(std::string_view text);
Json ReadJsonFile(const std::filesystem::path& path);

}  // namespace fpemu
