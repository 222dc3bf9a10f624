// Numbers and indices as reports word them.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "fpemu/emu/settings.h"

namespace fpemu {

// "98,304"
std::string Grouped(int64_t count);
// "12%", "0.35%" or "99.97%": never 0% or 100% unless it is.
std::string Percent(double share);
// "0-31, 64 and 96-127", cut short after a few runs. The indices are in order.
std::string Runs(const std::vector<int64_t>& indices);
// With control characters escaped, for a terminal.
std::string Printable(const std::string& text);

// Lines that the terminal text and the HTML page share.
struct Report;
struct Cause;
struct Finding;
std::string Headline(const Report& report);
std::string ArithmeticLine(const Report& report);
std::string BoundLine(const Report& report);
// For a terminal.
std::string CauseLines(const std::vector<Cause>& causes, const std::vector<Finding>& findings);

}  // namespace fpemu
