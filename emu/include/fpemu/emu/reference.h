// Single outputs by the scalar definition.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "fpemu/emu/arithmetic.h"
#include "fpemu/emu/engine.h"

namespace fpemu {

// Dot (dot.h) on two rows of factors.
float ReferenceSum(const Datapath& datapath, const Path& path, std::span<const Unpacked> a,
                   std::span<const Unpacked> b, float acc, float factor = 1);

// The same for the output at `at` of a branch whose plan has a promotion.
float PromotedSum(const Problem& problem, size_t branch, const Position& at, const Plan& plan,
                  std::span<const Unpacked> a, std::span<const Unpacked> b, float factor = 1);

// The initial accumulator of one output.
float AccAt(const Problem& problem, const Position& at);

}  // namespace fpemu
