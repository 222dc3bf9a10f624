#include "checkpoint/write/selection.h"

#include <fnmatch.h>

#include <algorithm>

#include "checkpoint/architecture.h"
#include "checkpoint/conventions.h"
#include "checkpoint/write/loader_limits.h"
#include "fpemu/formats/advice.h"

namespace fpemu::checkpoint {
namespace {

// With no configuration to say what kind of model it is, any matrix but these counts as a layer.
const std::vector<std::string> kNeverLinear = {"*embed*", "*token_embd*", "*lm_head*",
                                               "*norm*",  "*router*",     "*_expert_gate.*"};

bool MatchesAny(const Weight& weight, const std::vector<std::string>& patterns) {
  return std::ranges::any_of(patterns, [&](const std::string& pattern) {
    return fnmatch(pattern.c_str(), weight.name.c_str(), 0) == 0 ||
           fnmatch(pattern.c_str(), LayerName(weight.name).c_str(), 0) == 0;
  });
}

// Empty for a role that may be quantized.
std::string RoleInWords(Role role) {
  switch (role) {
    case Role::kHead:
      return "an output layer";
    case Role::kRouter:
      return "a router of experts";
    case Role::kEmbedding:
      return "an embedding";
    case Role::kConv1D:
      return "a Conv1D, which is stored K x N and which no loader takes packed";
    default:
      return "";
  }
}

void CheckPatterns(const Checkpoint& source, std::string_view option,
                   const std::vector<std::string>& patterns) {
  const auto matches_something = [&](const std::string& pattern) {
    const std::vector<std::string> only = {pattern};
    return std::ranges::any_of(source.weights,
                               [&](const Weight& weight) { return MatchesAny(weight, only); });
  };
  for (const std::string& pattern : patterns) {
    if (matches_something(pattern)) continue;
    const std::string wider = "*" + pattern + "*";
    Fail("{} matches no tensor of {}. {}", advice::Option(option, pattern), source.path.string(),
         matches_something(wider)
             ? "A pattern must match a whole name: try " + files::Quoted(wider) + "."
             : "`fpemu inspect` lists the names.");
  }
}

bool NamesItsLayers(const Checkpoint& source) {
  const auto architecture = source.metadata.find("general.architecture");
  if (source.kind == "GGUF" && architecture != source.metadata.end() &&
      architecture->second != "unknown") {
    return true;
  }
  return source.config.files && source.config.files->has_config_json;
}

}  // namespace

Selection::Selection(const Checkpoint& source, const ConversionOptions& options)
    : source_(source),
      options_(options),
      by_role_(options.convention != nullptr || source.is_model()) {
  CheckPatterns(source, "exclude", options.exclude);
  CheckPatterns(source, "include", options.include);
  for (const Weight& weight : source.weights)
    has_matrices_ |= weight.shape.size() >= 2 && HasValues(weight);
  for (const std::string& pattern : options.include) {
    const auto is_matrix_of_it = [&](const Weight& weight) {
      return weight.shape.size() >= 2 && MatchesAny(weight, {pattern});
    };
    if (by_role_ && std::ranges::none_of(source.weights, is_matrix_of_it))
      Fail("{} matches no matrix of {}", advice::Option("include", pattern), source.path.string());
  }
}

std::string Selection::WhyLeft(const Weight& weight) const {
  const size_t rank = weight.shape.size();
  if (!HasValues(weight)) return "not F32, BF16 or F16";
  if (MatchesAny(weight, options_.exclude)) return "excluded";
  const bool included = MatchesAny(weight, options_.include);
  if (!included && (weight.scheme || weight.convention != nullptr)) return "quantized already";
  if (!by_role_) return rank >= 2 || (rank == 1 && (included || !has_matrices_)) ? "" : "a vector";
  if (rank < 2) return "a vector";
  if (included) CheckIncluded(weight);
  std::string reason = included ? "" : WhyNoLayer(weight);
  if (!reason.empty()) return reason;
  const Convention* to = options_.convention;
  if (rank == 2 ? Is(to, "gpt-oss") : StackFormFor(source_, weight, to) == StackForm::kNone) {
    reason = rank == 2 ? "gpt-oss holds only stacks of experts"
                       : fmt::format("{} has no form for this stack",
                                     to != nullptr ? to->name : "a file of fpemu's own");
    if (included) Fail("it cannot be included: {}", reason);
  }
  return reason;
}

std::string Selection::WhyNoLayer(const Weight& weight) const {
  const Role role = RoleOf(source_.config, weight);
  if (role == Role::kLinear || role == Role::kExperts) return "";
  if (role != Role::kUnknown) return RoleInWords(role);
  const bool plausible = weight.shape.size() == 2
                             ? weight.name.ends_with(".weight") || source_.weights.size() == 1
                             : weight.shape.size() == 3 && MatchesAny(weight, {"*exp*.weight"});
  if (!NamesItsLayers(source_) && plausible && !MatchesAny(weight, kNeverLinear)) return "";
  return "not known to be a linear layer";
}

void Selection::CheckIncluded(const Weight& weight) const {
  const Convention* to = options_.convention;
  if (to == nullptr || Is(to, "gguf") || !source_.is_model()) return;
  const Role role = RoleOf(source_.config, weight);
  if (role == Role::kEmbedding || role == Role::kConv1D)
    Fail("it cannot be included: it is {}", RoleInWords(role));
  if (role == Role::kHead && source_.config.ties_head &&
      LastPart(LayerName(weight.name)) == "lm_head")
    Fail("it cannot be included: it is tied to the embedding");
  if (role != Role::kExperts && (weight.shape.size() != 2 || !weight.name.ends_with(".weight")))
    Fail("it cannot be included: a linear layer's weight is a matrix called P.weight");
  if (role == Role::kRouter && !options_.other_loader)
    FailForLoader("it is a router of experts, which transformers takes only in floats");
}

StackForm StackFormFor(const Checkpoint& source, const Weight& stack, const Convention* to) {
  if (stack.shape.size() != 3) return to == nullptr ? StackForm::kWhole : StackForm::kNone;
  if (Is(to, "gguf")) return StackForm::kWhole;
  const std::string& type = source.config.model_type;
  const bool transposed = stack.stored_transposed || IsTransposedInFloats(source, stack);
  if (to == nullptr) return transposed ? StackForm::kNone : StackForm::kWhole;
  if (Is(to, "gpt-oss"))
    return type == "gpt_oss" || type.empty() ? StackForm::kWhole : StackForm::kNone;
  if (Is(to, "modelopt") && transposed) return StackForm::kTransposed;
  if (!SplitExperts(source, stack).empty()) return StackForm::kSplit;
  return Is(to, "modelopt") && !source.is_model() ? StackForm::kWhole : StackForm::kNone;
}

}  // namespace fpemu::checkpoint
