// Which weights `quantize` takes.
#pragma once

#include "checkpoint/write/checkpoint_writer.h"

namespace fpemu::checkpoint {

class Selection {
 public:
  // Fails on a pattern that matches nothing.
  Selection(const Checkpoint& source, const ConversionOptions& options);

  // Why the weight stays as it is; empty if it is to be quantized. Fails if --include asks for a
  // weight that no loader would take quantized.
  std::string WhyLeft(const Weight& weight) const;

  // Whether layers are told by their names, where a plain file has only matrices.
  bool by_role() const { return by_role_; }

 private:
  std::string WhyNoLayer(const Weight& weight) const;
  void CheckIncluded(const Weight& weight) const;

  const Checkpoint& source_;
  const ConversionOptions& options_;
  bool by_role_;
  bool has_matrices_ = false;
};

// How a convention stores a quantized stack of experts.
enum class StackForm : uint8_t {
  kNone,
  kWhole,       // [E, N, K]
  kTransposed,  // ModelOpt's [E, K, N]
  kSplit,       // a layer for each expert
};

// `to` is null for fpemu's own names.
StackForm StackFormFor(const Checkpoint& source, const Weight& stack, const Convention* to);

}  // namespace fpemu::checkpoint
