#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "fpemu/formats/advice.h"
#include "fpemu/formats/names.h"
#include "fpemu/verify/audit.h"
#include "text.h"

namespace fpemu {
namespace {

std::string CommandFor(const GenerateOptions& options) {
  std::string command = fmt::format("fpemu generate --shape {}x{}x{} --profile {}", options.m,
                                    options.n, options.k, options.profile);
  if (options.batch > 1) command += fmt::format(" --batch {}", options.batch);
  if (options.dual) command += " --dual";
  return fmt::format("{} {} -o better.safetensors", command,
                     advice::Options(options.settings.values(), advice::CommandLine()));
}

}  // namespace

std::string ToText(const AuditReport& report) {
  const Tolerance& tolerance = report.tolerance;
  std::string test = tolerance.cosine
                         ? fmt::format("a cosine of {:g}", *tolerance.cosine)
                         : fmt::format("rtol {:g} and atol {:g}", tolerance.rtol, tolerance.atol);
  if (report.cosine_with_sources) {
    test += fmt::format(" against the product of the sources (a right kernel's cosine is {:.5g})",
                        *report.cosine_with_sources);
  } else if (report.has_sources) {
    test += " against the quantized product, as no right kernel is that near to the sources'";
  }
  if (report.unnoticed.empty())
    return fmt::format("With {}, these inputs catch all {} faults that were tried.\n", test,
                       report.tried);
  std::string text = fmt::format("With {}, these inputs let {} of {} faults pass:\n", test,
                                 report.unnoticed.size(), report.tried);
  for (const UnnoticedFault& fault : report.unnoticed) {
    const std::string effect =
        fault.changed == 0
            ? "It changes no output."
            : fmt::format("It changes {} of the outputs, by up to {:.3g}.",
                          Percent(static_cast<double>(fault.changed) / report.outputs),
                          fault.max_error);
    const std::string remedy =
        !fault.exposed_by.empty()
            ? fmt::format(" Exposed by {} inputs.", ListNames(fault.exposed_by))
        : fault.changed > 0 && report.tries_inputs
            ? " No inputs expose it at this tolerance; `fpemu verify` needs none."
            : "";
    text += fmt::format("  {:<16} {}\n  {:<16} {}{}\n", fault.id, fault.text, "", effect, remedy);
  }
  if (report.better_inputs)
    text += fmt::format("For the inputs that expose most, run\n  {}\n",
                        CommandFor(*report.better_inputs));
  return text;
}

std::string ToJson(const AuditReport& report) {
  using Json = nlohmann::ordered_json;
  Json unnoticed = Json::array();
  for (const UnnoticedFault& fault : report.unnoticed) {
    unnoticed.push_back({{"id", fault.id},
                         {"operand", fault.operand ? Json(*fault.operand) : Json()},
                         {"text", fault.text},
                         {"changed", fault.changed},
                         {"max_error", fault.max_error},
                         {"exposed_by", fault.exposed_by}});
  }
  const Tolerance& tolerance = report.tolerance;
  const Json json = {
      {"schema", 1},
      {"tolerance", tolerance.cosine ? Json{{"cosine", *tolerance.cosine}}
                                     : Json{{"rtol", tolerance.rtol}, {"atol", tolerance.atol}}},
      {"cosine_with_sources",
       report.cosine_with_sources ? Json(*report.cosine_with_sources) : Json()},
      {"outputs", report.outputs},
      {"tried", report.tried},
      {"unnoticed", unnoticed},
      {"better_inputs", report.better_inputs ? Json(CommandFor(*report.better_inputs)) : Json()}};
  return json.dump(2) + "\n";
}

}  // namespace fpemu
