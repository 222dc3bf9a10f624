// An input tensor as it lies in the kernel's memory, so that it can be read at any address.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "fpemu/emu/problem.h"
#include "fpemu/verify/report.h"
#include "rules/rule.h"

namespace fpemu::diagnosis {

// Fills `items` from the start of a row, and reads on past the row's end if `items` is longer.
// Returns false if a read falls outside the tensor: a dump cannot say what the kernel found there,
// and the item becomes 0.
using RowSource = std::function<bool(int64_t batch, int64_t row, std::span<uint32_t> items)>;

// The other groups of a grouped GEMM, into whose tensors a wrong offset leads.
struct Siblings {
  const Case* whole = nullptr;
  std::span<const Case> groups;
  size_t own = 0;
  bool thorough = true;        // if not, this group gets only the quick searches
  std::optional<Cause> cause;  // what was confirmed in the last bad group
};

class Stored {
 public:
  using Locate = std::function<void(int64_t batch, int64_t row, std::span<int64_t> addresses)>;

  Stored() = default;
  // With `has_padding`, the matrix also holds the layout's padding. Otherwise that is zero.
  Stored(std::string name, const Matrix& matrix, rules::Site site, bool has_padding,
         const Siblings& siblings = {});

  const std::string& name() const { return name_; }
  // Null if the operand has no such tensor.
  const std::shared_ptr<const rules::Site>& site() const { return site_; }
  int64_t batches() const { return site_->size()[rules::kBatch]; }
  int64_t rows() const { return site_->size()[rules::kRow]; }
  int64_t columns() const { return site_->size()[rules::kColumn]; }

  // Returns false, and gives 0, for an address that the dump does not hold.
  bool Load(int64_t address, uint32_t& item) const {
    if (static_cast<uint64_t>(address) >= own_.items) return LoadElsewhere(address, item);
    item = LoadItem(own_.data + address * item_bytes_, item_bytes_);
    return true;
  }
  // The same for many. Returns false if some address is not held.
  bool Load(std::span<const int64_t> addresses, std::span<uint32_t> items) const;
  // The index of the item that starts an operand's row.
  rules::Index StartOf(int64_t batch, int64_t row) const {
    return {batches() == 1 ? 0 : batch, row / tile_rows, 0};
  }
  // The map of a row whose items, from the column `first` on, take those of the columns `source`.
  Finding MapOfRow(int64_t batch, int64_t row, int64_t first,
                   const std::function<int64_t(int64_t column)>& source) const;
  // Whether a tensor with as many columns has its items at the same addresses, batch strides aside.
  bool SharesAddresses(const rules::Site& other) const;
  // A rule's addresses for an operand's row. The rule may be that of a tensor with other rows, or
  // in another layout, and then picks the items of the same indices.
  void Follow(const rules::Rule& rule, int64_t batch, int64_t row, int64_t first_column,
              std::span<int64_t> addresses) const;
  RowSource Read(Locate locate) const;
  RowSource ReadRightly() const;

  int64_t tile_rows = 1;   // how many rows of the operand share a row of this tensor
  bool in_memory = false;  // not so if the kernel makes the tensor itself

 private:
  struct Segment {
    int64_t start = 0;
    uint64_t items = 0;
    const uint8_t* data = nullptr;
  };

  bool LoadElsewhere(int64_t address, uint32_t& item) const;
  void AddSiblings(const Siblings& siblings, rules::Site& site);

  std::string name_;
  std::shared_ptr<const rules::Site> site_;
  std::shared_ptr<const void> owner_;
  int item_bytes_ = 1;
  Segment own_;
  std::vector<Segment> others_;  // in the order of their addresses
};

}  // namespace fpemu::diagnosis
