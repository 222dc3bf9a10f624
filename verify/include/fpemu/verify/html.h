// Reports as HTML that needs no network and no scripts. The result is always valid UTF-8.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "fpemu/verify/report.h"

namespace fpemu {

// A whole page. `command` reproduces the report, and is left out if empty.
std::string ToHtml(const Report& report, std::string_view command = {});
// One <div> for a notebook or another page. Its styles reach nothing outside it.
std::string ToHtmlFragment(const Report& report, std::string_view command = {});

// One line that bash or zsh splits into exactly these words.
std::string ShellCommand(const std::vector<std::string>& words);

}  // namespace fpemu
