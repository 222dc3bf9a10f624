#pragma once

#include <vector>

#include "fpemu/emu/resident.h"
#include "runtime.h"

namespace fpemu::cuda {

// All its work goes into the default stream of one device.
class CudaResident : public Resident {
 public:
  explicit CudaResident(int index) : index_(index) {}

  Tensor ToHost(const Tensor& tensor) override;
  void Gather(std::span<const Strand> strands) override;
  Survey Compare(const Problem& problem, const Arithmetic& exact) override;
  Missed Misses(const Problem& problem, const Arithmetic& arithmetic,
                const Window& window) override;
  bool IsQuick(const Problem& problem, const Arithmetic& arithmetic) override;

  // The problem with all that the window needs on the device, for as long as `scratch` lives.
  Problem OnDevice(const Problem& problem, const Window& window, Scratch& scratch) const;

 private:
  struct Mirror {
    Tensor original;
    Tensor copy;  // of all its bytes, so that offsets are the same in both
  };

  int index_;
  std::vector<Mirror> mirrors_;
};

}  // namespace fpemu::cuda
