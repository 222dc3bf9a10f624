// Generated inputs that show what a case's own inputs hide.
#pragma once

#include "diagnosis/hypothesis.h"
#include "fpemu/emu/generate.h"

namespace fpemu::diagnosis {

// For inputs with the shapes, formats and layouts of the model's case.
GenerateOptions LikeCase(const Model& model, std::string_view profile);

// Inputs on which the hypothesis and its rivals give different outputs.
TellingInput FindTellingInput(const Model& base, const judge::Bound& bound,
                              const Hypothesis& hypothesis, const std::vector<Hypothesis>& rivals);

}  // namespace fpemu::diagnosis
