// Finds where the kernel read a whole row from, by trying every start on that row's outputs.
#include <algorithm>
#include <set>

#include "diagnosis/recovery/recovery.h"

namespace fpemu::diagnosis {
namespace {

constexpr int64_t kWorkOnAddresses = 15 * kMillisecond;

class RowTracer {
 public:
  RowTracer(const Scene& scene, const Lookup& lookup)
      : scene_(scene),
        lookup_(lookup),
        site_(*lookup.site),
        of_a_(lookup.target.operands[0] == 0),
        stored_(lookup.StoredIn(scene.model, lookup.target.operands[0])),
        bad_(of_a_ ? scene.rows : scene.columns) {}

  // The row that each bad row was read from, as tables of growing period.
  void AddTables(rules::Rules& rules) {
    if (stored_.tile_rows > 1) return;
    const int64_t rows = site_.size()[rules::kRow];
    std::vector<int64_t> sources = Indices(rows);
    int64_t traced = 0;  // all rows before this one
    for (const int64_t row : bad_) {
      const rules::Index start = stored_.StartOf(scene_.batch, row);
      // Shuffles keep a row within its tile, so the rows that differ in low bits come first.
      const auto distance = [&](int64_t flip) -> std::optional<int64_t> {
        if ((row ^ flip) >= rows) return std::nullopt;
        return site_.Address({start[rules::kBatch], row ^ flip, 0}) - site_.Address(start);
      };
      const std::optional<int64_t> flip =
          FirstFit(WitnessesOf(row), static_cast<int64_t>(std::bit_ceil<uint64_t>(rows)), distance);
      if (!flip) break;
      sources[row] = row ^ *flip;
      traced = row == bad_.back() ? rows : row + 1;
    }
    if (traced == rows) rules.push_back(rules::TableRule(site_, rules::kRow, sources));
    for (int64_t period = 2; period < rows; period *= 2) {
      const int64_t first = bad_.front() / period * period;
      if (first + period > traced) break;
      std::vector table(sources.begin() + first, sources.begin() + first + period);
      for (int64_t& source : table) source -= first;
      rules.push_back(rules::TableRule(site_, rules::kRow, table));
    }
  }

  // Any offset or stride, from where one bad row was read.
  void AddAddresses(int64_t row, rules::Rules& rules) {
    work_ = kWorkOnAddresses;
    if (site_.unit.empty()) return;
    const rules::Index start = stored_.StartOf(scene_.batch, row);
    constexpr int64_t kProductsPerNanosecond = 4;
    const Witnesses witnesses = WitnessesOf(row);
    if (witnesses.all().empty()) return;
    const std::optional<std::vector<int64_t>> slid =
        Misreader(witnesses, lookup_, scene_.model.problem.k)
            .Slide(kWorkOnAddresses * kProductsPerNanosecond / scene_.model.problem.k);
    const auto distance = [&](int64_t i) -> std::optional<int64_t> {
      const int64_t own = slid ? (*slid)[i - 1] : i % 2 == 0 ? i / 2 : -(i + 1) / 2;
      return site_.Holds(site_.Address(start) + own) ? std::optional(own) : std::nullopt;
    };
    if (const std::optional<int64_t> i = FirstFit(
            witnesses, slid ? std::ssize(*slid) + 1 : 2 * (site_.end - site_.first), distance))
      std::ranges::move(rules::RulesThatMove(site_, start, distance(*i).value()),
                        std::back_inserter(rules));
  }

 private:
  Witnesses WitnessesOf(int64_t row) {
    constexpr int64_t kOutputsPerRow = 6;
    const std::vector<int64_t>& across = of_a_ ? scene_.columns : scene_.rows;
    std::vector<Position> outputs;
    // Half of the row's outputs are kept for confirming.
    for (const int64_t other :
         Spread(across, std::min(kOutputsPerRow, CeilDiv(std::ssize(across), 2))))
      outputs.push_back({scene_.batch, of_a_ ? row : other, of_a_ ? other : row});
    scene_.used->insert(scene_.used->end(), outputs.begin(), outputs.end());
    work_ -= kWorkPerElement * scene_.model.depth * (std::ssize(outputs) + 1);
    return {scene_.model, scene_.bound, outputs};
  }

  // The first candidate from 1 on under whose distance the row gives its outputs.
  template <typename Distance>
  std::optional<int64_t> FirstFit(const Witnesses& witnesses, int64_t candidates,
                                  const Distance& distance) {
    if (witnesses.all().empty()) return std::nullopt;
    Misreader misreader(witnesses, lookup_, scene_.model.problem.k, rows_);
    int64_t shift = 0;
    const rules::Rule rule = {
        .site = &site_, .locate = [&](const rules::Index& first, std::span<int64_t> addresses) {
          site_.Addresses(first, addresses, shift);
        }};
    Changes changes;
    for (int64_t i = 1; i < candidates && work_ > 0; ++i) {
      const std::optional<int64_t> own = distance(i);
      if (!own) continue;
      shift = *own;
      size_t agreed = 0;
      while (agreed < witnesses.all().size() && misreader(rule, agreed, changes) &&
             witnesses.Accepts(witnesses.all()[agreed], changes(0, 0), changes(0, 1))) {
        ++agreed;
      }
      work_ -= misreader.TakeWork();
      if (agreed == witnesses.all().size()) return i;
    }
    return std::nullopt;
  }

  const Scene& scene_;
  const Lookup& lookup_;
  const rules::Site& site_;
  bool of_a_;
  const Stored& stored_;
  const std::vector<int64_t>& bad_;
  std::shared_ptr<Misreader::Rows> rows_ = std::make_shared<Misreader::Rows>();
  // Whole rows are cheap to match and often shuffled, so they get more.
  int64_t work_ = (lookup_.part == Lookup::Part::kRows ? 60 : 10) * kMillisecond;
};

}  // namespace

rules::Rules RecoverRows(const Scene& scene, const Lookup& lookup) {
  rules::Rules rules;
  if (lookup.part == Lookup::Part::kBlocks) return rules;
  RowTracer tracer(scene, lookup);
  tracer.AddTables(rules);
  // The first row has the shortest way to go under a wrong stride, but an offset may take it out of
  // the tensor.
  const std::vector<int64_t>& bad = lookup.target.operands[0] == 0 ? scene.rows : scene.columns;
  for (const int64_t row : std::set{bad.front(), bad[bad.size() / 2]})
    tracer.AddAddresses(row, rules);
  return rules;
}

}  // namespace fpemu::diagnosis
