#include <fmt/core.h>

#include <nlohmann/json.hpp>

#include "drift/wording.h"
#include "fpemu/formats/float_environment.h"
#include "fpemu/verify/report.h"

namespace fpemu {
namespace {

using Json = nlohmann::ordered_json;

template <typename T>
Json OrNull(const std::optional<T>& value) {
  return value ? Json(*value) : Json();
}

template <typename T, typename Convert>
Json Each(const std::vector<T>& items, const Convert& convert) {
  Json array = Json::array();
  for (const T& item : items) array.push_back(convert(item));
  return array;
}

// The keys are settings, so they can be given back to fpemu.
Json MatchJson(const Match& match) {
  const Settings settings = SettingsOf(match.arithmetic);
  Json json = {{"unit", match.arithmetic.unit->name},
               {"k_slice", nullptr},
               {"evidence", Name(match.evidence)}};
  for (const auto& [name, value] : settings.values()) {
    json[name] = name.starts_with("k_") ? OrNull(settings.GetInteger(name)) : Json(value);
  }
  return json;
}

// JSON has no NaN or infinity: such a value is null, and its bits say which it is.
Json DriftJson(const Drift& drift, const FloatFormat& format) {
  const auto bits = [&](uint32_t code) {
    return fmt::format("0x{:0{}X}", code, CodeBits(format) / 4);
  };
  const auto bucket = [](const UlpBucket& x) -> Json {
    return {{"min_ulps", x.least},
            {"max_ulps", x.most},
            {"count", x.count},
            {"toward_zero", x.toward_zero}};
  };
  const auto worst = [&](const WorstOutput& x) -> Json {
    return {{"batch", x.at.batch},
            {"row", x.at.row},
            {"column", x.at.column},
            {"got", x.got},
            {"exact", x.exact},
            {"got_bits", bits(x.got_bits)},
            {"exact_bits", bits(x.exact_bits)},
            {"ulps", x.ulps < 0 ? Json() : Json(x.ulps)}};
  };
  return {{"max_error", drift.max_error},
          {"rms_error", drift.rms_error},
          {"bias", drift.bias},
          {"rms_exact", drift.rms_exact},
          {"max_ulps", drift.max_ulps},
          {"equal", drift.equal},
          {"histogram", Each(drift.histogram, bucket)},
          {"worst", Each(drift.worst, worst)}};
}

Json CauseJson(const Cause& cause) {
  return {{"id", cause.id},
          {"operand", OrNull(cause.operand)},
          {"confirmed", cause.confirmed},
          {"text", cause.text},
          {"fix", cause.fix},
          {"flags", cause.flags.empty() ? Json() : Json(cause.flags)},
          {"alternatives", cause.alternatives}};
}

Json FindingJson(const Finding& finding) {
  return {{"id", finding.id},
          {"text", finding.text},
          {"residual", OrNull(finding.residual)},
          {"data", finding.data}};
}

}  // namespace

std::string ToJson(const Report& report) {
  const FloatEnvironment environment;
  const bool bounded = report.verdict != Verdict::kBitExact;
  const Json json = {
      {"schema", 1},
      {"verdict", Name(report.verdict)},
      {"device", report.device},
      {"problem",
       {{"batch", report.batch},
        {"m", report.m},
        {"n", report.n},
        {"k", report.k},
        {"a_format", report.a_format},
        {"b_format", report.b_format},
        {"out_dtype", report.out_format.name}}},
      {"outputs", report.outputs},
      {"telling", report.telling},
      {"bit_equal", report.bit_equal},
      {"out_of_bound", report.out_of_bound},
      {"arithmetic", MatchJson(report.arithmetic)},
      {"also_match", Each(report.also_match, MatchJson)},
      {"bound", bounded
                    ? Json{{"name", report.bound.name},
                           {"hidden_fault", report.bound.hidden_fault},
                           {"objection",
                            report.bound.objection.empty() ? Json() : Json(report.bound.objection)}}
                    : Json()},
      {"drift", WithStudy(DriftJson(report.drift, report.out_format), report)},
      {"causes", Each(report.causes, CauseJson)},
      {"findings", Each(report.findings, FindingJson)},
      {"warnings", report.warnings},
  };
  return json.dump(2, ' ', false, Json::error_handler_t::replace) + "\n";
}

}  // namespace fpemu
