// The verdict `lossy`: the output passes once a step is declared, and the step is known to be
// there.
#pragma once

#include <memory>
#include <optional>

#include "judge/hearing.h"
#include "judge/loss/losses.h"

namespace fpemu::judge {

struct FoundLoss {
  Loss loss;
  std::unique_ptr<Hearing> hearing;  // with the loss declared

  // Whether the case's `allowed_steps` let it pass.
  bool IsAllowedBy(const Settings& settings) const;
  // With their proof and their flags.
  std::vector<Cause> Causes() const;
};

// `plain` is the hearing of the case as it is. A loss that is not proven still needs
// a diagnosis that finds nothing else.
std::optional<FoundLoss> FindLoss(Hearing& plain, Engine& engine, const Progress& progress);

// None unless the case passes with the loss declared, and the loss is known to be there. A loss
// that is only plausible is also returned with a hearing that is undecided: the case then has no
// verdict.
std::optional<FoundLoss> TryLoss(Hearing& plain, const Loss& loss, Engine& engine,
                                 const Progress& progress);

}  // namespace fpemu::judge
