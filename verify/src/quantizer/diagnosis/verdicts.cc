#include "quantizer/diagnosis/verdicts.h"

#include <fmt/core.h>

#include "fpemu/formats/names.h"

namespace fpemu::quantizer {

std::string Where(const rules::Zone& zone, const rules::Site& site) {
  const std::string words = zone.Words(site);
  return words.empty() ? "" : " in " + words;
}

std::string RecipeNames(const std::vector<const Recipe*>& recipes) {
  constexpr size_t kMostShown = 4;
  std::vector<std::string> names;
  for (const Recipe* recipe : recipes) {
    if (names.size() < kMostShown && (recipe->of.empty() || names.empty()))
      names.emplace_back(recipe->name);
  }
  return ListNames(names, "and");
}

std::optional<rules::Trace> Traced(const rules::Site& site, const rules::Match& match,
                                   const std::function<uint64_t(int64_t address)>& bits_at) {
  std::optional<rules::Trace> writes = FindWrites(site, match, bits_at);
  if (writes && writes->unexplained == 0 && writes->lost == 0) return writes;
  const std::optional<rules::Trace> reads =
      FindReads(site, [&](const rules::Index& place, int64_t address) {
        const rules::Index item = site.ItemAt(address);
        return item[rules::kRow] < site.size()[rules::kRow] &&
               item[rules::kColumn] < site.size()[rules::kColumn] &&
               match(item, site.Address(place));
      });
  return reads && (!writes || (reads->Beats(*writes) &&
                               (writes->unexplained > 0 || reads->bits() < writes->bits())))
             ? reads
             : writes;
}

Verdicts Misplaced(const std::string& id, const std::string& tensor, std::string_view items,
                   const rules::Trace& trace) {
  const bool overflows = trace.rule.kind == rules::Rule::Kind::kOverflow;
  const bool named = trace.rule.kind == rules::Rule::Kind::kLayout && trace.rule.layout != nullptr;
  return {{{overflows ? "offset-overflow" : id, tensor, trace.unexplained == 0 && !trace.loose,
            fmt::format("The {} are right, but misplaced: {}", items, trace.Words(items)),
            named ? fmt::format("Write them as {}, or describe them as {}.",
                                trace.rule.site->layout().name, trace.rule.layout->name)
                  : trace.rule.Fix()}},
          {MapFinding(tensor, *trace.rule.site, trace.direction, trace.moves)}};
}

Cause Unwritten(const std::string& tensor, bool confirmed, const std::string& text) {
  return {"unwritten", tensor, confirmed, text,
          "Check the grid's size and the masks of the stores. Filling the buffer with a pattern "
          "first makes this plain."};
}

}  // namespace fpemu::quantizer
