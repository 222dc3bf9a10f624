// Which 16-bit step, of those that a case does not declare, could have made a kernel's output.
#pragma once

#include <vector>

#include "judge/rounding/specimen.h"

namespace fpemu::judge {

struct Loss {
  enum class Proof : uint8_t {
    kNone,        // it only comes nearer than the exact sum does
    kPlausible,   // its errors depend on what no dump shows, and too few outputs show their pattern
    kNear,        // it gives many of the outputs, but so might a small fault
    kPattern,     // the errors have its pattern, far beyond chance
    kReproduced,  // it gives the specimen's outputs
  };

  Settings steps;  // they declare it
  Proof proof = Proof::kNone;
  // In bits, how much less the outputs surprise once the loss is assumed.
  double evidence = 0;
  // It is one of a few dozen usual candidates, and not one of thousands of splits of K.
  bool usual = true;
  // The cause ids of other losses that give the same outputs.
  std::vector<std::string> alternatives;
  // It gives the outputs clearly better than the best wrong factor does.
  bool beats_a_factor = true;

  bool is_proven() const { return proof >= Proof::kPattern; }
  bool BeyondChance() const { return proof == Proof::kPattern || evidence >= (usual ? 16 : 28); }
};

enum class LossScope : uint8_t { kAll, kAfterTheProducts };

// Losses in a fixed order, which can be emulated. The best comes first.
std::vector<Loss> ProposeLosses(const Specimen& specimen, const Settings& settings,
                                LossScope scope);

// Losses that cannot be emulated from a dump: partial sums that atomics add in any order, and an
// alpha that is shared out between the operands in an unknown way.
std::vector<Loss> SuspectLosses(const Specimen& specimen, const Settings& settings);

// A cause for each step, with no word yet on its proof.
std::vector<Cause> CausesOfLoss(const Problem& problem, const Settings& steps);

}  // namespace fpemu::judge
