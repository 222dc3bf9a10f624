// What the searches for a layer's fault share. A fault is sifted on a few of the bad rows, and
// confirmed by a hearing of the whole output.
#pragma once

#include <map>
#include <mutex>

#include "layers/diagnosis/diagnose.h"
#include "layers/diagnosis/faults.h"
#include "layers/trials.h"

namespace fpemu::layers {

inline constexpr std::string_view kAlikeDoubt =
    " But the outputs are so alike that lost products, or another row's, would look the same.";

class Inquiry {
 public:
  Inquiry(const Case& input, const Resolver& resolve, Hearing& hearing, Engine& engine,
          const Progress& progress);

  const Case& input() const { return input_; }
  const ops::Layer& layer() const { return layer_; }
  const Hearing& hearing() const { return hearing_; }
  Report& report() const { return hearing_.report; }
  Engine& engine() const { return engine_; }
  const std::vector<int64_t>& bad_rows() const { return bad_rows_; }
  const ops::Piece& sample() const { return sample_; }
  // For a MoE layer: the experts all of whose tokens are bad.
  const std::vector<int64_t>& bad_experts() const { return bad_experts_; }
  // What it costs to emulate so many rows, in about a nanosecond of one core each.
  int64_t WorkOf(int64_t rows) const;
  // How often that can be done in `milliseconds`, or in the time of a passing check if that is
  // longer.
  int64_t Affordable(int64_t milliseconds, int64_t rows) const;

  // Fails if the fault does not suit the tensors.
  ops::Layer LayerWith(const Fault& fault) const;
  // The arithmetic that came nearest to the kernel, as far as it suits a changed layer.
  Settings ArithmeticFor(const ops::Layer& layer) const;
  // See Score. Infinite if the fault does not suit the tensors.
  double CostOf(const Fault& fault, const ops::Piece& piece, Engine& engine) const;
  // What the kernel wrote, and what a layer gives.
  ops::Coded Got(const ops::Piece& piece) const;
  ops::Coded Emulated(const ops::Layer& layer, const ops::Piece& piece) const;

  // Whether the outputs of a row are mostly their mean, as for inputs of one sign.
  bool AreAlike() const;

  // Puts the fault into the report that explains the output, if there is one.
  // `fitted` faults have numbers or rules that were chosen to fit this output.
  bool TryFaults(const std::vector<Fault>& faults, bool fitted = true);

 private:
  struct Held {
    const Fault* fault;
    Hearing hearing;
    std::string region;
  };

  std::optional<Held> Hold(const Fault& fault);
  // Whether the fault leaves errors of at most this share of the sample's RMS.
  bool IsWithin(const Fault& fault, double share) const;
  // LayerWith, for emulating a sample under ArithmeticFor.
  ops::Layer SampledWith(const Fault& fault) const;
  bool Conclude(const Held& best, bool fitted, const std::vector<const Fault*>& rivals);

  const Case& input_;
  const Resolver& resolve_;
  ops::Layer layer_;
  Hearing& hearing_;
  Engine& engine_;
  const Progress& progress_;
  std::vector<int64_t> bad_rows_;
  std::vector<int64_t> bad_experts_;
  ops::Piece sample_;
  mutable std::mutex mutex_;
  mutable std::map<std::pair<std::vector<int64_t>, size_t>, ops::Lines>
      first_products_;     // by rows and input
  int hearings_left_ = 5;  // each costs a passing check
};

// The stage in which a layer reads that tensor, or has a fault of that id.
std::string StageOf(const ops::Layer& layer, const Cause& cause);

// Slips in the index arithmetic of the layer's tensors that bring a bad row much nearer.
std::vector<Fault> SiftIndexSlips(const Inquiry& inquiry);
// Each bad expert takes one of its tensors from another, whichever that is.
std::vector<Fault> RecoverExpertSources(const Inquiry& inquiry);
// Solves for the weight with which each expert's result went into each bad token.
std::vector<Fault> RecoverRouting(const Inquiry& inquiry);
// Factors on the result: one for all, for each row, or for each column. Adds findings too.
std::vector<Fault> RecoverGains(const Inquiry& inquiry);
// The values are right, but the kernel quantizes or stores them wrongly. Returns whether it has put
// a confirmed cause into the report.
bool DiagnoseResult(const Inquiry& inquiry);

}  // namespace fpemu::layers
