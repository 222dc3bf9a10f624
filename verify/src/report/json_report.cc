#include <fmt/core.h>

#include <nlohmann/json.hpp>

#include "drift/wording.h"
#include "fpemu/formats/advice.h"
#include "fpemu/formats/float_environment.h"
#include "fpemu/verify/check.h"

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
    json[name] = value;
  }
  for (const Key<int64_t>& count : {key::kKSlice, key::kKWays, key::kKWidth, key::kKResidue}) {
    if (const std::optional<int64_t> value = settings.Get(count))
      json[std::string(count.name)] = *value == 0 ? Json() : Json(*value);
  }
  return json;
}

// JSON has no NaN or infinity: such a value is null, and its bits say which it is.
Json DriftJson(const Drift& drift, const FloatFormat& format) {
  const auto bits = [&](uint32_t code) {
    return fmt::format("0x{:0{}X}", code, CeilDiv(CodeBits(format), 4));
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
  const Metadata& settings = cause.settings.values();
  const std::optional<TellingInput>& telling = cause.telling;
  return {
      {"id", cause.id},
      {"operand", OrNull(cause.operand)},
      {"confirmed", cause.confirmed},
      {"text", cause.text},
      {"fix", cause.fix},
      {"flags", settings.empty() ? Json() : Json(advice::Options(settings, advice::CommandLine()))},
      {"settings", settings},
      {"alternatives", cause.alternatives},
      {"stage", cause.stage.empty() ? Json() : Json(cause.stage)},
      {"telling_input", telling ? Json{{"profile", telling->profile},
                                       {"shape", {telling->m, telling->n, telling->k}},
                                       {"tried", telling->tried}}
                                : Json()}};
}

Json FindingJson(const Finding& finding) {
  return {{"id", finding.id},
          {"text", finding.text},
          {"residual", OrNull(finding.residual)},
          {"data", finding.data}};
}

Json ReportJson(const Report& report) {
  const FloatEnvironment environment;
  const bool bounded = report.verdict != Verdict::kBitExact;
  Json json = {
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
      {"drift", drift::WithStudy(DriftJson(report.drift, report.out_format), report)},
      {"causes", Each(report.causes, CauseJson)},
      {"findings", Each(report.findings, FindingJson)},
      {"warnings", report.warnings},
  };
  if (!report.layer) return json;
  if (!report.layer->multiplies) json["arithmetic"] = Json::object();
  for (const auto& [name, value] : report.layer->steps.values()) json["arithmetic"][name] = value;
  json["drift"]["stages"] = Each(report.layer->stages, [](const StageDrift& x) -> Json {
    return {{"stage", x.stage}, {"share", x.share}};
  });
  return json;
}

Json ReportJson(const QuantizerReport& report) {
  Json examples = Json::array();
  for (const UnexplainedBlock& example : report.examples) {
    examples.push_back({{"row", example.row},
                        {"block", example.block},
                        {"x", example.x},
                        {"scale", example.scale},
                        {"expected_scale", example.expected_scale},
                        {"codes", example.codes},
                        {"expected_codes", example.expected_codes}});
  }
  return {{"schema", 1},
          {"verdict", Name(report.verdict)},
          {"device", "cpu"},
          {"format", report.format},
          {"recipes", report.recipes},
          {"closest", report.closest},
          {"data_layouts", report.data_layouts},
          {"scale_layouts", report.scale_layouts},
          {"blocks", report.blocks},
          {"open_blocks", report.open_blocks},
          {"near_tie_blocks", report.near_tie_blocks},
          {"differing_blocks", report.differing_blocks},
          {"unexplained_blocks", report.unexplained_blocks},
          {"nan_padding", report.nan_padding},
          {"examples", examples},
          {"notes", report.notes},
          {"causes", Each(report.causes, CauseJson)},
          {"findings", Each(report.findings, FindingJson)}};
}

Json PartJson(const Part& part) {
  return std::visit([](const auto& report) { return ReportJson(report); }, part.report);
}

// Replaces the counts and lists of `whole` with those of all the groups together.
void AddGroups(const Result& result, Json& whole) {
  constexpr const char* kCounts[] = {"outputs", "telling", "bit_equal", "out_of_bound"};
  constexpr const char* kLists[] = {"causes", "findings"};
  for (const char* key : kCounts) whole[key] = 0;
  for (const char* key : kLists) whole[key] = Json::array();
  for (const Part& part : result.parts) {
    Json own = PartJson(part);
    own["group"] = part.group.value();
    for (const char* key : kCounts)
      whole[key] = whole[key].get<int64_t>() + own[key].get<int64_t>();
    for (const char* key : kLists) {
      for (Json item : own[key]) {
        item["group"] = own["group"];
        whole[key].push_back(item);
      }
    }
    whole["groups"].push_back(std::move(own));
  }
  whole["warnings"] = result.warnings();
}

std::string Dumped(const Json& json) {
  return json.dump(2, ' ', false, Json::error_handler_t::replace) + "\n";
}

}  // namespace

std::string ToJson(const Report& report) { return Dumped(ReportJson(report)); }

std::string ToJson(const QuantizerReport& report) { return Dumped(ReportJson(report)); }

std::string ToJson(const Result& result) {
  Json whole = PartJson(result.worst());
  if (result.worst().group) AddGroups(result, whole);
  whole["op"] = result.op;
  whole["parts"] = Each(result.parts, [&](const Part& part) -> Json {
    Json own = {{"name", part.name}, {"verdict", Name(part.verdict())}};
    if (result.parts.size() > 1 && !part.group) own["report"] = PartJson(part);
    return own;
  });
  return Dumped(whole);
}

}  // namespace fpemu
