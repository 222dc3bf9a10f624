// A drift study as reports word it.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string>
#include <utility>
#include <vector>

#include "fpemu/verify/report.h"

namespace fpemu::drift {

// "a sample of 256 outputs" or "all 96 outputs"
std::string SampleLabel(int64_t sampled, int64_t outputs);
// "ampere, ada" or "hopper and 3 more"
std::string UnitsLabel(const UnitDrift& unit);
// By name, with the total last, and what is unexplained only if there is any.
std::vector<std::pair<std::string, ErrorSize>> PartsOf(const ErrorSplit& split);

// Labels and lines for a terminal; none if the report has no study.
std::vector<std::pair<std::string, std::string>> StudyLines(const Report& report);
// `drift` with the keys `split`, `growth` and `units`, each null where it was not measured.
nlohmann::ordered_json WithStudy(nlohmann::ordered_json drift, const Report& report);

}  // namespace fpemu::drift
