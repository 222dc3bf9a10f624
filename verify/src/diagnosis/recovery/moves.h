// The items that a rule moves: a sample of them for the report, and how much they prove.
#pragma once

#include "diagnosis/recovery/lookup.h"
#include "rules/trace.h"

namespace fpemu::diagnosis {

// Gives a RuleFault its map, on the rows of some bad outputs, and its doubt if the moves prove
// little. Returns false if they are so few that chance would supply a rule for them.
bool AddMap(const Model& model, const Lookup& lookup, const rules::Rule& rule,
            const rules::Stretch& along_k, std::span<const Position> bad, Fault& fault);

// Zeros may come from anywhere, outside the tensor too. So where a rule that is no known layout
// leads into padding, it is a guess. This is the share of the moves that do.
double GuessedShare(const rules::Rule& rule, const rules::Site& site,
                    std::span<const rules::Move> moves);
inline constexpr double kMostlyGuessed = 0.5;

}  // namespace fpemu::diagnosis
