// The types that PTX instructions name.
#pragma once

#include <bit>
#include <cstdint>
#include <string_view>

#include "fpemu/formats/float_format.h"

namespace fpemu::sim {

// The low `bits` of a word, from 1 to 64.
constexpr uint64_t Low(uint64_t word, int bits) { return word & ~uint64_t{0} >> (64 - bits); }
constexpr int64_t Signed(uint64_t word, int bits) {
  return static_cast<int64_t>(word << (64 - bits)) >> (64 - bits);
}

struct Type {
  enum class Kind : uint8_t { kBits, kUnsigned, kSigned, kFloat };

  std::string_view name;
  Kind kind = Kind::kBits;
  int bits = 0;                         // that each element takes
  int count = 1;                        // 2 for a packed pair, whose first element is the low one
  const FloatFormat* format = nullptr;  // of any float but f64

  constexpr int total_bits() const { return bits * count; }
  constexpr bool is_float() const { return kind == Kind::kFloat; }
  constexpr bool is_signed() const { return kind == Kind::kSigned; }
  // A register's bits above its type may hold anything, so every reader goes through one of these.
  constexpr uint64_t Extended(uint64_t word) const {
    return is_signed() ? Signed(word, bits) : Low(word, bits);
  }
  constexpr double Value(uint64_t word) const {
    if (format == nullptr) return std::bit_cast<double>(word);
    return format == &kF32 ? std::bit_cast<float>(static_cast<uint32_t>(word))
                           : Decode(*format, Low(word, bits));
  }
};

inline constexpr Type kTypes[] = {{"pred", Type::Kind::kBits, 1},
                                  {"b8", Type::Kind::kBits, 8},
                                  {"b16", Type::Kind::kBits, 16},
                                  {"b32", Type::Kind::kBits, 32},
                                  {"b64", Type::Kind::kBits, 64},
                                  {"u8", Type::Kind::kUnsigned, 8},
                                  {"u16", Type::Kind::kUnsigned, 16},
                                  {"u32", Type::Kind::kUnsigned, 32},
                                  {"u64", Type::Kind::kUnsigned, 64},
                                  {"u16x2", Type::Kind::kUnsigned, 16, 2},
                                  {"s8", Type::Kind::kSigned, 8},
                                  {"s16", Type::Kind::kSigned, 16},
                                  {"s32", Type::Kind::kSigned, 32},
                                  {"s64", Type::Kind::kSigned, 64},
                                  {"s16x2", Type::Kind::kSigned, 16, 2},
                                  {"f64", Type::Kind::kFloat, 64},
                                  {"f32", Type::Kind::kFloat, 32, 1, &kF32},
                                  {"f32x2", Type::Kind::kFloat, 32, 2, &kF32},
                                  {"tf32", Type::Kind::kFloat, 32, 1, &kTf32},
                                  {"f16", Type::Kind::kFloat, 16, 1, &kF16},
                                  {"f16x2", Type::Kind::kFloat, 16, 2, &kF16},
                                  {"bf16", Type::Kind::kFloat, 16, 1, &kBf16},
                                  {"bf16x2", Type::Kind::kFloat, 16, 2, &kBf16},
                                  {"e4m3", Type::Kind::kFloat, 8, 1, &kE4M3},
                                  {"e4m3x2", Type::Kind::kFloat, 8, 2, &kE4M3},
                                  {"e5m2", Type::Kind::kFloat, 8, 1, &kE5M2},
                                  {"e5m2x2", Type::Kind::kFloat, 8, 2, &kE5M2},
                                  {"e2m3", Type::Kind::kFloat, 8, 1, &kE2M3},
                                  {"e2m3x2", Type::Kind::kFloat, 8, 2, &kE2M3},
                                  {"e3m2", Type::Kind::kFloat, 8, 1, &kE3M2},
                                  {"e3m2x2", Type::Kind::kFloat, 8, 2, &kE3M2},
                                  {"e2m1", Type::Kind::kFloat, 4, 1, &kE2M1},
                                  {"e2m1x2", Type::Kind::kFloat, 4, 2, &kE2M1},
                                  {"ue4m3", Type::Kind::kFloat, 8, 1, &kUE4M3},
                                  {"ue8m0", Type::Kind::kFloat, 8, 1, &kE8M0},
                                  {"ue8m0x2", Type::Kind::kFloat, 8, 2, &kE8M0}};

// Null if there is none of that name.
constexpr const Type* FindType(std::string_view name) {
  for (const Type& type : kTypes) {
    if (type.name == name) return &type;
  }
  return nullptr;
}

}  // namespace fpemu::sim
