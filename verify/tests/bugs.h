// Each class of fault as a change to the test kernel, with random particulars.
#pragma once

#include "kernel.h"

namespace fpemu::testing {

class Dice {
 public:
  explicit Dice(uint64_t seed) : engine_(seed) {}

  int Below(int limit) { return static_cast<int>(engine_() % limit); }
  bool Chance(int one_in) { return Below(one_in) == 0; }
  template <typename T>
  T Pick(std::initializer_list<T> values) {
    return values.begin()[Below(static_cast<int>(values.size()))];
  }
  float Between(float low, float high) {
    return low + (high - low) * static_cast<float>(Below(1 << 20)) / (1 << 20);
  }

 private:
  std::mt19937_64 engine_;
};

struct Bug {
  std::string id;
  std::string group;  // two bugs of one group would merge into one
  // Chooses an operation in which the bug can occur, before the buffers are filled.
  std::function<void(Kernel&, Dice&)> arrange;
  // Puts into the inputs what brings it out.
  std::function<void(Kernel&, Dice&)> provoke;
  std::function<void(Kernel&, Dice&)> plant;
};

// A alone, B alone (both of its halves), or all.
inline std::vector<Side*> SomeSides(Kernel& kernel, Dice& dice, bool may_be_all = true) {
  const int choice = kernel.recipe.empty() ? dice.Below(may_be_all ? 3 : 2) : 1;
  std::vector<Side*> sides;
  for (size_t i = choice == 1 ? 1 : 0; i < (choice == 0 ? 1 : kernel.sides.size()); ++i)
    sides.push_back(&kernel.sides[i]);
  return sides;
}

inline void ReadAs(Buffer& buffer, const Tiling& tiling) {
  buffer.address = [&tiling, rows = buffer.rows, columns = buffer.columns](int l, int r, int c) {
    return l * tiling.Size(rows, columns) + tiling.At(r, c, columns);
  };
}

// The kernel's wrapper shuffles a buffer that needs no shuffling, or no more.
inline void ShuffleAgain(Buffer& buffer, const Tiling& tiling, int batch) {
  const int rows = RoundUp(buffer.rows, buffer.stored->row_multiple);
  const int columns = RoundUp(buffer.columns, buffer.stored->column_multiple);
  const int size = tiling.Size(rows, columns);
  std::vector<uint8_t> shuffled(batch * size);
  for (int i = 0; i < batch * rows * columns; ++i) {
    shuffled[i / columns / rows * size + tiling.At(i / columns % rows, i % columns, columns)] =
        buffer.bytes[i];
  }
  buffer.bytes = shuffled;
  buffer.address = [size, stored = buffer.stored, own = buffer.columns](int l, int r, int c) {
    return l * size + stored->At(r, c, own);
  };
}

inline void MakeDual(Kernel& kernel, Dice& /*dice*/) {
  if (!kernel.dual()) kernel.sides.push_back(kernel.sides[1]);
  kernel.n = std::max(kernel.n, 16);
}

inline std::vector<Bug> LayoutBugs() {
  return {
      {"scale-layout",
       "scale address",
       {},
       {},
       [](Kernel& kernel, Dice& dice) {
         const std::vector<Side*> sides = SomeSides(kernel, dice);
         const Tiling* own = sides.back()->scales.stored;
         const Tiling* other = dice.Pick({&kBlocked, &kBlocked, &kEightByFour, &kAiterScale});
         const int way = dice.Below(3);
         for (Side* side : sides) {
           if (way == 0) {
             ShuffleAgain(side->scales, own == &kLinear ? *other : *own, kernel.batch);
           } else {
             ReadAs(side->scales, own != &kLinear && (way == 1 || own == other) ? kLinear : *other);
           }
         }
       }},
      {"data-layout",
       "data address",
       [](Kernel& kernel, Dice& dice) {
         kernel.n = RoundUp(kernel.n, 16);
         kernel.k = RoundUp(kernel.k, 64);
         const Tiling* stored = dice.Pick({&kLinear, &kAiterData});
         for (size_t i = 1; i < kernel.sides.size(); ++i) kernel.sides[i].data.stored = stored;
       },
       {},
       [](Kernel& kernel, Dice& dice) {
         const bool again = dice.Chance(2);
         for (size_t i = 1; i < kernel.sides.size(); ++i) {
           Buffer& data = kernel.sides[i].data;
           again ? ShuffleAgain(data, kAiterData, kernel.batch)
                 : ReadAs(data, data.stored == &kLinear ? kAiterData : kLinear);
         }
       }},
      {"nibble-order",
       "order",
       {},
       {},
       [](Kernel& kernel, Dice& dice) {
         const int half = dice.Chance(2) ? 0 : kernel.block() / 2;
         for (Side* side : SomeSides(kernel, dice, false)) {
           side->element = [half](int k) {
             return half == 0 ? k ^ 1 : k - k % (2 * half) + k % half * 2 + k / half % 2;
           };
         }
       }},
      {"gate-up",
       "branches",
       MakeDual,
       {},
       [](Kernel& kernel, Dice& dice) {
         kernel.row_of = [n = kernel.n, swaps = dice.Chance(2), spared = dice.Below(4)](
                             int branch, int row, bool scales) {
           if (spared == (scales ? 1 : 0)) return std::pair(branch, row);
           return swaps ? std::pair(1 - branch, row)
                        : std::pair((2 * row + branch) / n, (2 * row + branch) % n);
         };
       }},
      {"shard-boundary",
       "scale index",
       {},
       {},
       [](Kernel& kernel, Dice& dice) {
         const int from = kernel.k / kernel.block() / dice.Pick({2, 2, 4}) * kernel.block();
         const int shift = dice.Pick({-2, -1, 2}) * kernel.block() / 2;
         for (Side* side : SomeSides(kernel, dice)) {
           side->scale_position = [=, k = kernel.k](int i) {
             return i < from || i >= k ? i : std::clamp(i + shift, 0, k - 1);
           };
         }
       }},
      // Real offsets wrap at 2^31; a narrower one keeps the test small.
      {"offset-overflow",
       "data address",
       [](Kernel& kernel, Dice&) { kernel.n = std::max(kernel.n, 48); },
       {},
       [](Kernel& kernel, Dice&) {
         for (size_t i = 1; i < kernel.sides.size(); ++i) {
           Buffer& data = kernel.sides[i].data;
           data.address = [wrap = std::bit_floor(data.bytes.size() * 7 / 8), size = data.size(),
                           stored = data.stored, columns = data.columns](int l, int r, int c) {
             return static_cast<int>((l * size + stored->At(r, c, columns)) % wrap);
           };
         }
       }},
  };
}

inline std::vector<Bug> ValueBugs() {
  return {
      {"recipe",
       "recipe",
       [](Kernel& kernel, Dice& dice) {
         kernel.nvfp4 = false;
         kernel.k = RoundUp(kernel.k, 32);
         kernel.recipe = "mx_aiter_even";
         kernel.used_recipe = dice.Pick({"mx_torchao_floor", "mx_aiter_away", "mx_triton_up",
                                         "mx_aiter_nearest", "mx_torchao_ceil"});
       },
       {},
       [](Kernel&, Dice&) {}},
      {"scale-decode", "scale value",
       [](Kernel& kernel, Dice&) { kernel.nvfp4 = kernel.recipe.empty(); },
       [](Kernel& kernel, Dice& dice) {
         for (Side& side : kernel.sides) {
           Buffer& scales = side.scales;
           for (int r = dice.Below(std::min(3, scales.rows));
                r < scales.rows && (kernel.nvfp4 || &side != &kernel.sides[0]);
                r += 1 + dice.Below(9)) {
             for (int c = 0; c < scales.columns; ++c)
               scales.At(0, r, c) = kernel.nvfp4 ? 1 + dice.Below(12) : 100 + dice.Below(6);
           }
         }
       },
       [](Kernel& kernel, Dice& dice) {
         const bool flushes = dice.Chance(2);
         for (Side* side : SomeSides(kernel, dice)) {
           side->scale_value = [flushes, nvfp4 = kernel.nvfp4](int byte, double value) {
             if (!nvfp4) return value < 0x1p-24 ? 0 : value;
             return byte == 0 || byte >= 8 ? value : flushes ? 0 : (1 + byte / 8.0) / 128;
           };
         }
       }},
      {"value-table",
       "table",
       {},
       {},
       [](Kernel& kernel, Dice& dice) {
         const int magnitude = dice.Below(8);
         const double wrong = dice.Pick({0.25, 0.75, 1.25, 2.5, 5.0, 7.0});
         const bool normalised = dice.Chance(3);
         for (Side* side : SomeSides(kernel, dice)) {
           side->element_value = [=](int code, double value) {
             if (normalised)
               return code % 8 < 2 ? std::copysign(0.5 + code % 8 * 0.25, value) : value;
             return code % 8 == magnitude ? std::copysign(wrong, value) : value;
           };
         }
       }},
      {"global-scale",
       "gain",
       [](Kernel& kernel, Dice& dice) { kernel.alpha = {dice.Between(0.05F, 0.6F)}; },
       {},
       [](Kernel& kernel, Dice& dice) {
         kernel.alpha_used = [way = dice.Below(4), other = dice.Between(1.1F, 1.9F)](
                                 float alpha, int which, int) {
           return which != 0 ? alpha
                  : way == 0 ? 1
                  : way == 1 ? 1 / alpha
                  : way == 2 ? alpha * alpha
                             : alpha * other;
         };
       }},
      {"fused-scale", "gain",
       [](Kernel& kernel, Dice& dice) {
         kernel.n = std::max(kernel.n, 32);
         kernel.alpha = {dice.Between(0.3F, 0.9F)};
       },
       [](Kernel& kernel, Dice& dice) {
         if (dice.Chance(2)) return;
         kernel.alpha.resize(kernel.n / 3, kernel.alpha[0]);
         kernel.alpha.resize(kernel.n, kernel.alpha[0] * dice.Between(1.2F, 1.8F));
       },
       [](Kernel& kernel, Dice& dice) {
         const float ratio = kernel.alpha.size() > 1 ? 1 : dice.Between(0.4F, 0.8F);
         kernel.alpha_used = [=, first = kernel.alpha[0], from = kernel.n / 2](float alpha,
                                                                               int which, int c) {
           return which != 0 ? alpha : c < from ? first : first * ratio;
         };
       }},
      {"power-of-two",
       "gain",
       {},
       {},
       [](Kernel& kernel, Dice& dice) {
         kernel.alpha_used = [factor = dice.Pick({2.0F, 0.5F, 4.0F, 0.25F}), dual = kernel.dual()](
                                 float alpha, int which, int) {
           return dual == (which != 0) ? alpha * factor : alpha;
         };
       }},
      {"activation",
       "activation",
       [](Kernel& kernel, Dice& dice) {
         MakeDual(kernel, dice);
         kernel.oai = true;
         kernel.alpha1 = kernel.alpha2 = 5 / std::sqrt(static_cast<float>(kernel.k));
       },
       {},
       [](Kernel& kernel, Dice& dice) {
         *dice.Pick({&kernel.clamps, &kernel.shifts, &kernel.slopes}) = false;
       }},
  };
}

inline std::vector<Bug> LoopBugs() {
  return {
      {"k-range",
       "depth",
       {},
       {},
       [](Kernel& kernel, Dice& dice) {
         const int way = dice.Below(4);
         const int tile = std::min(dice.Pick({32, 64, 128}),
                                   static_cast<int>(std::bit_floor<unsigned>(kernel.k / 2)));
         const int first =
             way == 1 ? dice.Below(kernel.k / tile) * tile : (kernel.k - 1) / tile * tile;
         if (way == 0 && kernel.sides[1].scales.stored == &kLinear &&
             kernel.sides[0].scales.stored == &kLinear && kernel.recipe.empty() && kernel.n > 8) {
           kernel.depth = (kernel.k / tile + 1) * tile;
         } else {
           kernel.weight = [=, times = dice.Chance(4) ? 2.0 : 0.0](int k) {
             return k >= first && k < first + tile ? times : 1;
           };
         }
       }},
      {"padding", "depth",
       [](Kernel& kernel, Dice&) {
         kernel.k = kernel.k / 128 * 128 + 64 + (kernel.nvfp4 ? 32 : 0);
         for (Side& side : kernel.sides) side = {{.stored = &kLinear}, {.stored = &kBlocked}};
       },
       [](Kernel& kernel, Dice& dice) {
         Buffer& scales = kernel.sides[1].scales;
         for (int r = dice.Below(std::min(scales.rows, 5)); r < scales.rows;
              r += 1 + dice.Below(20))
           scales.At(0, r, scales.columns) = 0xFF;
       },
       [](Kernel& kernel, Dice&) {
         kernel.depth = RoundUp(kernel.k, 4 * kernel.block());
         kernel.zero_data_past_k = true;
       }},
      {"unwritten",
       "store",
       {},
       {},
       [](Kernel& kernel, Dice& dice) {
         const int row = dice.Below((kernel.m + 15) / 16) * 16;
         const int column = dice.Below((kernel.n + 15) / 16) * 16;
         kernel.store = [=, old = dice.Pick({0.0F, 0.0F, std::nanf(""), 42.0F}),
                         edge = dice.Chance(2) && kernel.m > 16,
                         m = kernel.m](int l, int r, int c, float value) {
           return (edge ? r >= (m - 1) / 16 * 16
                        : l == 0 && r / 16 == row / 16 && c / 16 == column / 16)
                      ? old
                      : value;
         };
       }},
      {"narrow-partials",
       "precision",
       {},
       {},
       [](Kernel& kernel, Dice& dice) {
         kernel.slice = RoundUp(kernel.k / dice.Pick({2, 4, 8}), 32);
         kernel.partial = kernel.out == kBf16 || dice.Chance(2) ? kBf16 : kF16;
         if (dice.Chance(2)) kernel.total = kernel.partial;
       }},
      {"output-rounding",
       "precision",
       [](Kernel& kernel, Dice& dice) {
         kernel.out = dice.Pick({kBf16, kF16});
       },
       {},
       [](Kernel& kernel, Dice&) { kernel.cast = Rounding::kTowardZero; }},
      {"alpha-rounding",
       "gain",
       [](Kernel& kernel, Dice& dice) {
         kernel.alpha = {(128.3F + static_cast<float>(dice.Below(127)) + dice.Between(0, 0.4F)) /
                         512};
       },
       {},
       [](Kernel& kernel, Dice&) {
         kernel.alpha_used = [](float alpha, int, int) {
           return static_cast<float>(Decode(kBf16, Encode(kBf16, alpha)));
         };
       }},
      {"bad-input", "input", [](Kernel& kernel, Dice&) { kernel.n = std::max(kernel.n, 8); },
       [](Kernel& kernel, Dice& dice) {
         Buffer& scales = kernel.sides[1].scales;
         scales.At(0, dice.Below(scales.rows), dice.Below(scales.columns)) =
             kernel.nvfp4 ? 0x7F : 0xFF;
       },
       [](Kernel&, Dice&) {}},
      // Each run has its damage somewhere else: see RunWithBugs.
      {"race",
       "store",
       [](Kernel& kernel, Dice&) { kernel.m = std::max(kernel.m, 64); },
       {},
       [](Kernel& kernel, Dice& dice) {
         kernel.store = [tile = dice.Below(kernel.m / 8), error = dice.Between(0.2F, 0.9F)](
                            int, int r, int c, float value) {
           return r / 8 == tile && c < 16
                      ? value * (1 + error * std::sin(static_cast<float>(r * 31 + c * 17) + error))
                      : value;
         };
       }},
  };
}

inline std::vector<Bug> AllBugs() {
  std::vector<Bug> all;
  for (const auto& group : {LayoutBugs(), ValueBugs(), LoopBugs()})
    all.insert(all.end(), group.begin(), group.end());
  return all;
}

// Any operation, shape, format and layout.
inline Kernel RandomKernel(Dice& dice) {
  Kernel kernel;
  const int operation = dice.Below(8);  // 0: GEMV, 1: dual, 2: A quantized on the way
  kernel.batch = operation == 0 || dice.Chance(8) ? 1 + dice.Below(3) : 1;
  kernel.m = operation == 0 ? 100 + dice.Below(300)
                            : dice.Pick({4 + dice.Below(60), 64, 128, 65 + dice.Below(100)});
  kernel.n = operation == 0 ? 1 : dice.Pick({24 + dice.Below(60), 64, 128, 65 + dice.Below(100)});
  kernel.nvfp4 = operation != 2 && !dice.Chance(3);
  kernel.k = dice.Chance(2) ? 256 * (1 + dice.Below(6)) : 32 * (6 + dice.Below(40));
  kernel.profile = dice.Pick({"gaussian", "gaussian", "gaussian", "outliers", "positive"});
  kernel.out = dice.Pick({kF32, kBf16, kBf16, kF16});
  const Tiling* scales = dice.Pick({&kLinear, &kLinear, &kBlocked, &kAiterScale});
  kernel.sides.assign(operation == 1 ? 3 : 2, {{.stored = &kLinear}, {.stored = scales}});
  if (operation == 2) kernel.recipe = kernel.used_recipe = "mx_aiter_even";
  if (dice.Chance(4)) kernel.alpha = {dice.Between(0.01F, 0.4F)};
  if (!dice.Chance(3)) kernel.folded = dice.Between(0.5F, 2);
  kernel.truncates = dice.Chance(3);
  return kernel;
}

// The case of a random kernel with these bugs in it.
inline Case RunWithBugs(const std::vector<const Bug*>& bugs, uint64_t seed,
                        Tensor* without_bugs = nullptr) {
  Dice dice(seed);
  Kernel kernel = RandomKernel(dice);
  for (int round = 0; round < 2; ++round) {
    for (const Bug* bug : bugs) {
      if (bug->arrange) bug->arrange(kernel, dice);
    }
  }
  if (kernel.dual() && kernel.alpha1 == 0) {
    kernel.alpha1 = dice.Between(1, 3) / std::sqrt(static_cast<float>(kernel.k));
    kernel.alpha2 = dice.Between(1, 3) / std::sqrt(static_cast<float>(kernel.k));
  }
  if (kernel.out == kF16 && kernel.profile == "outliers") kernel.out = kBf16;  // it would overflow
  kernel.Fill(seed);
  for (const Bug* bug : bugs) {
    if (bug->provoke) bug->provoke(kernel, dice);
  }
  Case input = kernel.Inputs();
  if (without_bugs != nullptr) *without_bugs = kernel.Run();
  for (const Bug* bug : bugs) bug->plant(kernel, dice);
  input.tensors["out"] = kernel.Run();
  for (const Bug* bug : bugs) {
    for (int run = 2; bug->id == "race" && run <= 3; ++run) {
      bug->plant(kernel, dice);
      input.tensors["out" + std::to_string(run)] = kernel.Run();
    }
  }
  return input;
}

}  // namespace fpemu::testing
