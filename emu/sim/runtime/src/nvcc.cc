// The flags that an nvcc gets when a simulated program runs it.
#include <cstdlib>
#include <cstring>
#include <regex>
#include <set>
#include <span>

#include "front.h"
#include "session.h"

namespace fpemu::stand_in {
namespace {

// Only the architectures that the command names are added, so that the same code is compiled.
// "-gencode arch=compute_100a,code=sm_100a" gains "-gencode arch=compute_100a,code=compute_100a".
std::string FlagsToAdd(std::span<char*> words) {
  const auto rewrite = [&](const std::string& pattern, const std::string& format) {
    std::string last;
    for (char*& word : words) {
      std::cmatch match;
      if (!std::regex_match(word, match, std::regex(pattern))) continue;
      last = match[match.size() - 1];
      word = strdup(match.format(format).c_str());
    }
    return last;
  };
  const std::string option = "(|-arch=|--gpu-architecture=)";
  rewrite(option + "native", fmt::format("$01sm_{}", TheCard().capability));
  std::string flags = " -cudart shared";
  if (rewrite("(-G|--device-debug)", "$1").empty()) flags += " -lineinfo";
  // A fat binary loads wherever a cubin does, and has room for PTX beside the machine code.
  if (!rewrite("--?(cubin)", "--fatbin").empty()) {
    const std::string target = rewrite(option + "sm_(\\w+)", "$01compute_$2");
    if (!target.empty()) return flags + fmt::format(" -code=sm_{0},compute_{0}", target);
  }
  std::set<std::string> targets;
  for (const char* word : words) {
    std::cmatch match;
    if (std::regex_search(word, match, std::regex("(^|=)(compute_\\d+[af]?)(,|$)")))
      targets.insert(match[2]);
  }
  for (const std::string& target : targets)
    flags += fmt::format(" -gencode arch={0},code={0}", target);
  return flags;
}

}  // namespace
}  // namespace fpemu::stand_in

void fpemu_adapt_nvcc(int count, char** words) {
  const char* given = std::getenv("NVCC_APPEND_FLAGS");
  const std::string added = fpemu::stand_in::FlagsToAdd(std::span(words, count).subspan(1));
  setenv("NVCC_APPEND_FLAGS", ((given != nullptr ? given : "") + added).c_str(), 1);
}
