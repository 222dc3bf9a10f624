// The arguments that all commands on a case share.
#pragma once

#include <cstdint>
#include <vector>

#include "command.h"
#include "fpemu/emu/problem.h"

namespace fpemu::cli {

// `own`, followed by one flag for each setting.
std::vector<Option> WithSettings(std::vector<Option> own);
// Those, after the positional argument "case".
std::vector<Option> WithCase(std::vector<Option> own);

Settings SettingsOf(const Arguments& arguments);
Case CaseOf(const Arguments& arguments);

// Also takes "1e8".
int64_t WholeNumber(const Arguments& arguments, const std::string& name, int64_t otherwise);

}  // namespace fpemu::cli
