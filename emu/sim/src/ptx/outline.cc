#include "ptx/outline.h"

#include <charconv>

#include "ptx/terms.h"

namespace fpemu::sim {
namespace {

// One to three numbers.
Dim3 ParseSides(Tokens& in) {
  Dim3 sides = {in.Count(kMostThreads), 1, 1};
  for (size_t axis = 1; axis < 3 && in.Take(","); ++axis) sides[axis] = in.Count(kMostThreads);
  return sides;
}

// A declaration without a body leaves no trace.
void ParseDefinition(Tokens& in, std::map<std::string, Definition, std::less<>>& definitions) {
  Definition definition = {.results = ParseParameters(in), .body = in};
  std::string name = in.Word();
  definition.parameters = ParseParameters(in);
  while (!in.peek().empty() && in.peek() != "{") {
    const std::string_view word = in.Next();
    if (word == ";") return;
    if (word == ".pragma") in.SkipLine(in.line());
    if (word == ".reqnctapercluster") definition.cluster = ParseSides(in);
    if (word == ".maxntid" || word == ".reqntid") definition.most_threads = Volume(ParseSides(in));
  }
  definition.body = in;
  in.SkipPair("{", "}");
  definitions.try_emplace(std::move(name), std::move(definition));
}

void ParseDirective(Tokens& in, Outline& outline) {
  using enum Variable::Space;
  const int line = in.line();
  if (in.Take(".version") || in.Take(".address_size") || in.Take(".pragma") || in.Take(".alias"))
    return in.SkipLine(line);
  if (in.Take(".target")) {
    const std::string target = in.Word();
    if (target.starts_with("sm_"))
      std::from_chars(target.data() + 3, target.data() + target.size(), outline.capability);
    return in.SkipLine(line);
  }
  if (in.Take(".file")) {
    const auto index = static_cast<int>(in.Count(kMostCount));
    const std::string_view path = in.peek();
    if (path.size() < 2 || path[0] != '"') in.Refuse("a file's name");
    outline.files[index] = path.substr(1, path.size() - 2);
    return in.SkipLine(line);
  }
  if (in.Take(".section")) {
    in.Next();
    return in.SkipPair("{", "}");
  }
  const bool external = in.Take(".extern");
  if (!external && !in.Take(".visible") && !in.Take(".common")) in.Take(".weak");
  if (in.Take(".entry")) return ParseDefinition(in, outline.kernels);
  if (in.Take(".func")) return ParseDefinition(in, outline.functions);
  for (const auto& [word, space] : {std::pair(".shared", external ? kDynamicShared : kShared),
                                    {".global", kGlobal},
                                    {".const", kConstant}}) {
    if (!in.Take(word)) continue;
    Variable variable = ParseVariable(in, space);
    // Another module defines an external variable, and modules are not linked.
    if (!external || space == kDynamicShared) outline.variables.push_back(std::move(variable));
    return in.Expect(";");
  }
  in.Refuse("a directive");
}

}  // namespace

Outline::Outline(std::string_view ptx) {
  for (Tokens in(ptx); !in.peek().empty();) ParseDirective(in, *this);
}

}  // namespace fpemu::sim
