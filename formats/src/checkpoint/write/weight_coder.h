// The three ways in which a weight gets into the output's blocks: its codes and scales are kept,
// its codes get other scales of the same worth, or its values are quantized.
#pragma once

#include "checkpoint/write/tally.h"
#include "checkpoint/write/weight_writer.h"

namespace fpemu::checkpoint {

// Each method plans the weight's tensors. The weights and this object must outlive the writing.
class WeightCoder {
 public:
  // What the output has besides the weight's own codes and scales.
  struct Target {
    std::optional<GlobalScale> input_global;  // in the output's form
    bool transposed = false;                  // see WeightWriter
    bool single_level = false;                // the global scale must be 1
  };

  WeightCoder(const ConversionOptions& options, CheckpointWriter& writer, Tally& tally)
      : options_(options), writer_(writer), tally_(tally) {}

  // Weights of one fused name share their global scale once each has been announced here.
  void Fuse(const Weight& weight) { fused_[FusedName(weight.name)].push_back(&weight); }

  void PlanRepack(const Weight& weight, const Target& target);
  // Plans nothing, and gives false, unless every value is kept.
  bool PlanRescale(const Weight& weight, const BlockFormat& format, const Target& target);
  void PlanQuantize(const Weight& weight, const Recipe& recipe, const Target& target);

 private:
  WeightWriter PartsFor(const Weight& weight, const Shape& shape, const BlockFormat& format,
                        const std::optional<GlobalScale>& global, const Target& target) const;
  std::optional<GlobalScale> Converted(const std::optional<GlobalScale>& global,
                                       const std::string& name);
  double OverGroup(const Weight& weight, std::map<std::string, double>& known,
                   const std::function<double(const Weight&)>& measure) const;
  void CheckSingleLevel(const Weight& weight, const Recipe& recipe, const QuantizeOptions& scale);
  std::optional<GlobalScale> WriteQuantized(const Weight& weight, const Recipe& recipe,
                                            QuantizeOptions scale, const WeightWriter& parts,
                                            files::TensorWriter& file);

  const ConversionOptions& options_;
  CheckpointWriter& writer_;
  Tally& tally_;
  std::map<std::string, std::vector<const Weight*>> fused_;
  std::map<std::string, double> amaxes_;
  std::map<std::string, double> largest_scales_;
};

}  // namespace fpemu::checkpoint
