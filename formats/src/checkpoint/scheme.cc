#include "fpemu/formats/checkpoint/scheme.h"

#include <fmt/core.h>

namespace fpemu {
namespace {

std::string StaticName(const Scheme& scheme) {
  if (scheme == SchemeOf(kNvfp4Block32, scheme.dynamic)) return std::string(kNvfp4Block32.name);
  for (const BlockFormat& format : kBlockFormats) {
    if (format.scaled() && scheme == SchemeOf(format, scheme.dynamic))
      return std::string(format.name);
  }
  const std::string tile = scheme.columns != 0 ? fmt::format("{}x{}", scheme.rows, scheme.columns)
                           : scheme.rows == 0  ? "tensor"
                           : scheme.dynamic    ? "token"
                                               : "channel";
  return fmt::format("{} per {}{}", scheme.element.name, tile,
                     scheme.scale == ScaleType::kE8M0 ? " with e8m0 scales" : "");
}

}  // namespace

std::string Describe(const Scheme& scheme) {
  return (scheme.dynamic ? "dynamic " : "") + StaticName(scheme);
}

}  // namespace fpemu
