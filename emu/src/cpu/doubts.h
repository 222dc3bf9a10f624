// The outputs of a task that no kernel has proved yet. A kernel writes NaN for those, so a NaN sum
// is in doubt until its inputs show that it really is NaN.
#pragma once

#include <cstdint>
#include <vector>

#include "cpu/task.h"
#include "fpemu/emu/row_reader.h"

namespace fpemu::cpu {

class Doubts {
 public:
  // `totals` are the task's sums against `b`, laid out as in a Block. Settling changes them.
  Doubts(const Problem& problem, const Operand& b, const Plan& plan, const Task& task,
         float* totals);

  int64_t count() const { return count_; }
  // Takes the sums of the wide kernel, but for those that it marks as still in doubt.
  void Settle(const float* sums, const uint8_t* still);
  void SettleByReference();

 private:
  RowReader ReaderOf(bool down) const;
  // Settles the outputs of each row, or each column, that has a NaN factor.
  void SettleNanLines(bool down);

  const Problem& problem_;
  const Operand& b_;
  const Plan& plan_;
  const Task& task_;
  float* totals_;
  std::vector<uint8_t> marks_;  // laid out as the totals; empty if there never was a doubt
  int64_t count_ = 0;
};

}  // namespace fpemu::cpu
