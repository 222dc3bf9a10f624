// A case judged under the arithmetic that it declares: first by its bits, then by its errors.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "judge/rounding/rounding.h"
#include "judge/search.h"

namespace fpemu::judge {

class Hearing {
 public:
  enum class Outcome : uint8_t { kBitExact, kRounding, kUndecided, kFailed };  // best first

  // Also tries what the case leaves open of the steps before the matrix unit, and keeps the best.
  static std::unique_ptr<Hearing> Of(const Case& input, Engine& engine, const Progress& progress,
                                     const SearchOptions& search = {});
  // The same, where the case has been resolved already.
  static std::unique_ptr<Hearing> Of(const Case& input, const Problem& problem, Engine& engine,
                                     const Progress& progress, const SearchOptions& search);

  const Case& input() const { return input_; }
  // As the matrix unit sees it: see Prepared.
  const Problem& problem() const { return comparison_.problem(); }
  const Preparation& preparation() const { return preparation_; }
  Comparison& comparison() { return comparison_; }
  const Comparison& comparison() const { return comparison_; }
  const SearchResult& found() const { return found_; }
  // None where the bits decide.
  const std::optional<Judgement>& judgement() const { return judgement_; }
  const RoundingOptions& options() const { return options_; }

  Outcome outcome() const { return outcome_; }
  bool passes() const { return outcome_ <= Outcome::kRounding; }
  // It passes with errors no larger than those of f32, which leaves no room for a 16-bit step.
  bool passes_in_f32() const { return passes() && (!judgement_ || judgement_->keeps_f32()); }
  // For kUndecided: why, and what to do.
  const std::string& reason() const { return reason_; }

 private:
  // With `any_share`, an alpha in the operands may be shared out between them in any way.
  Hearing(const Case& input, const Problem& problem, bool any_share, Engine& engine,
          const Progress& progress, const SearchOptions& search);

  void Decide(Arithmetic declared, bool any_share, const SearchOptions& search);
  void RequireProof();

  Case input_;
  Preparation preparation_;
  Comparison comparison_;
  SearchResult found_;
  RoundingOptions options_;
  std::optional<Judgement> judgement_;
  Outcome outcome_ = Outcome::kUndecided;
  std::string reason_;
};

// Whether the operands hold alpha, and the case does not say how much of it A holds.
bool LeavesShareOpen(const Preparation& preparation);

}  // namespace fpemu::judge
