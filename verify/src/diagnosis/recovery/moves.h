// The items that a rule moves: a sample of them for the report, and how much they prove.
#pragma once

#include "diagnosis/recovery/lookup.h"

namespace fpemu::diagnosis {

// Gives a RuleFault its map, on the rows of some bad outputs, and its doubt if the moves prove
// little. Returns false if they are so few that chance would supply a rule for them.
bool AddMap(const Model& model, const Lookup& lookup, const rules::Rule& rule,
            const rules::Stretch& along_k, std::span<const Position> bad, Fault& fault);

}  // namespace fpemu::diagnosis
