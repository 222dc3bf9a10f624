#include "checkpoint/write/refusals.h"

#include <algorithm>

#include "fpemu/formats/advice.h"

namespace fpemu::checkpoint {

void RefuseProblems(const Checkpoint& source) {
  if (source.problems.empty()) return;
  Fail("{}: {}{}", source.path.string(), source.problems[0],
       source.problems.size() > 1 ? " (`fpemu inspect` lists more problems)" : "");
}

Dropped Drop(const Checkpoint& source, const std::vector<std::string>& names, OutputKind kind) {
  std::vector<std::string> choices = {kActivations, kKvCache};
  for (const Unknown& unknown : source.unknowns) {
    if (unknown.name.empty()) {
      Fail("{}: fpemu does not understand {}, so it cannot give the same model",
           source.path.string(), unknown.text);
    }
    if (std::ranges::count(choices, unknown.name) == 0) choices.push_back(unknown.name);
  }
  for (const auto& [name, reason] : source.unreadable) choices.push_back(name);
  const auto same = [](const std::string& name) {
    return [name = CanonicalName(name)](const std::string& x) { return CanonicalName(x) == name; };
  };
  for (const std::string& name : names) {
    if (std::ranges::none_of(choices, same(name))) FailUnknownName("thing to drop", name, choices);
  }
  const auto drops = [&](const std::string& name) {
    return std::ranges::any_of(names, same(name));
  };

  Dropped dropped{drops(kActivations), drops(kKvCache)};
  std::vector<std::string> obstacles;
  std::vector<std::string> to_drop;
  const auto settle = [&](const std::string& name, const std::string& text) {
    if (drops(name)) return dropped.losses.push_back("dropped " + text);
    if (obstacles.size() == 4) return;
    obstacles.push_back(text);
    to_drop.push_back(name);
  };
  for (const Unknown& unknown : source.unknowns) {
    settle(unknown.name, unknown.text);
    dropped.tensors.insert(unknown.tensors.begin(), unknown.tensors.end());
  }
  // A file of loose tensors is of use without one of them. A model is not.
  if (kind.folder || kind.gguf) {
    for (const auto& [name, reason] : source.unreadable)
      settle(name, fmt::format("the tensor {} ({})", name, reason));
  }
  if (!obstacles.empty()) {
    Fail(
        "{}: fpemu does not understand {}, and the output could be another model without that. To "
        "accept the loss, add {}.",
        source.path.string(), ListNames(obstacles, "or"), advice::List("drop", to_drop));
  }
  if (dropped.kv_cache) {
    for (const CacheScale& scale : source.cache_scales) dropped.tensors.insert(scale.tensor);
  }
  return dropped;
}

void RefuseMismatches(const Checkpoint& source, bool drops_activations) {
  for (const Defect& defect : source.mismatches) {
    const bool of_scale = defect.id == "missing-scale";
    if (defect.repairable || (of_scale && drops_activations)) continue;
    Fail("{}: {} {}", source.path.string(), defect.text,
         of_scale ? fmt::format("To quantize the weights alone, add {}.",
                                advice::List("drop", {"activations"}))
                  : "Correct the configuration first: `fpemu inspect` lists every problem.");
  }
}

}  // namespace fpemu::checkpoint
