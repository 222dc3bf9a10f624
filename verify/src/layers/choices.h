// What a case leaves open of a layer's arithmetic, as choices that a search makes one at a time.
#pragma once

#include <functional>
#include <vector>

#include "fpemu/ops/layer.h"

namespace fpemu::layers {

// Changes some settings of an arithmetic.
using Option = std::function<void(Settings&)>;

// Options that exclude each other, the likeliest first.
using Choice = std::vector<Option>;

// Whether one emulation costs so much that the search has to be sparing.
bool IsLarge(const ops::Layer& layer);

// The arithmetic to start from. Fails if no recipe and layout fit a quantized result.
Settings FirstGuess(const ops::Layer& layer, const Unit* card);

// All but the products' arithmetic, those with the largest effects first.
std::vector<Choice> ChoicesOf(const ops::Layer& layer);

// The products' arithmetic.
Choice ProductChoice(const ops::Layer& layer, const Unit* card);

// All that decides the codes between a MoE layer's GEMMs, in every combination with `products`.
Choice IntermediateChoice(const ops::Layer& layer, const Choice& products);

}  // namespace fpemu::layers
