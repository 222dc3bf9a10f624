// Recovers how a kernel makes its scales. Every recipe has the form round(c * a), where a measures
// the block. A stored scale then confines c to a span, and the right measure and rounding are those
// under which one c lies in the spans of all blocks.
#include <fmt/core.h>

#include <algorithm>

#include "quantizer/diagnosis/verdicts.h"
#include "spread.h"

namespace fpemu::quantizer {
namespace {

struct Measure {
  std::string words;  // empty for the block's own largest magnitude
  std::function<double(int64_t block)> of;
};

// The largest of `value` over a rectangle, or every `step`-th column of it.
template <typename Value>
double LargestIn(const Dump& dump, Range rows, Range columns, int64_t step, const Value& value) {
  double largest = 0;
  for (int64_t row = rows.first; row < std::min(rows.end(), dump.rows()); ++row) {
    for (int64_t c = std::max<int64_t>(columns.first, 0);
         c < std::min(columns.end(), dump.columns()); c += step)
      largest = std::max<double>(largest, value(dump.X(row, c)));
  }
  return largest;
}

void AddPartsOfTheBlock(const Dump& dump, std::vector<Measure>& measures) {
  const int64_t width = dump.ColumnsOf(0).count;
  const auto add = [&](const std::string& words, int64_t first, int64_t count, int64_t step) {
    measures.push_back({words, [=, &dump](int64_t block) {
                          return LargestIn(dump, dump.RowsOf(block),
                                           {dump.ColumnsOf(block).first + first, count}, step,
                                           [](float x) { return std::abs(x); });
                        }});
  };
  for (auto count = static_cast<int64_t>(std::bit_floor<uint64_t>(width - 1)); count > 0;
       count /= 2) {
    for (const int64_t first : {int64_t{0}, width - count})
      add(fmt::format("the largest magnitude of elements {} to {} of its block only", first,
                      first + count - 1),
          first, count, 1);
  }
  add("the largest magnitude of its block's even elements only", 0, width, 2);
  add("the largest magnitude of its block's odd elements only", 1, width - 1, 2);
  measures.push_back(
      {"its block's largest value, not its largest magnitude", [&dump](int64_t block) {
         return LargestIn(dump, dump.RowsOf(block), dump.ColumnsOf(block), 1,
                          [](float x) { return x; });
       }});
  for (const FloatFormat& format : {kBf16, kF16}) {
    measures.push_back(
        {fmt::format("its block's largest magnitude after rounding to {}", format.name),
         [&dump, format](int64_t block) {
           return Decode(format, Encode(format, dump.Largest(block)));
         }});
  }
  measures.push_back({"the inverse of its block's largest magnitude",
                      [&dump](int64_t block) { return 1 / dump.Largest(block); }});
}

void AddSeveralBlocks(const Dump& dump, std::vector<Measure>& measures) {
  const int64_t across = dump.scale_site().size()[rules::kColumn];
  const int64_t down = dump.blocks() / across;
  // Over a rectangle of blocks, or with `running` over those of them up to the block itself.
  const auto add = [&](const std::string& words, int64_t height, int64_t width, bool running) {
    std::vector<double> largest(dump.blocks());
    const auto corner = [&](int64_t block) {
      return block / across / height * height * across + block % across / width * width;
    };
    std::vector<double> own(dump.blocks());
    for (int64_t block = 0; block < dump.blocks(); ++block)
      own[block] = largest[corner(block)] = std::max(largest[corner(block)], dump.Largest(block));
    for (int64_t block = 0; block < dump.blocks() && !running; ++block)
      own[block] = largest[corner(block)];
    measures.push_back({words, [own = std::move(own)](int64_t block) { return own[block]; }});
  };
  constexpr int64_t kMostTogether = 8;
  for (int64_t width = 2; width < across && width <= kMostTogether; width *= 2)
    add(fmt::format("the largest magnitude of {} neighbouring blocks together", width), 1, width,
        false);
  for (const int64_t height : {2, 4, 16, 32, 128}) {
    if (height < down)
      add(fmt::format("the largest magnitude of its block in {} rows together", height), height, 1,
          false);
  }
  add("the largest magnitude of its whole row", 1, across, false);
  add("the largest magnitude so far in its row, as if that were never reset", 1, across, true);
  add("the largest magnitude so far in its column of blocks, as if that were never reset", down, 1,
      true);
}

struct Grading {
  FloatFormat format;
  Rounding rounding;
  std::string_view words;

  // The numbers that become this scale.
  Span Before(double scale, double room) const {
    const uint32_t code = Encode(format, scale);
    if (!(scale >= 0) || Decode(format, code) != scale) return {HUGE_VAL, 0};
    const double below = code == 0 ? 0 : Decode(format, code - 1);
    const double above = code == MaxFiniteCode(format) ? HUGE_VAL : Decode(format, code + 1);
    const Span span = rounding == Rounding::kTowardZero ? Span{code == 0 ? 0 : scale, above}
                      : rounding == Rounding::kAwayFromZero
                          ? Span{below, std::isinf(above) ? above : scale}
                          : Span{(below + scale) / 2, (scale + above) / 2};
    return {span.low * (1 - room), span.high * (1 + room)};
  }
};

std::vector<Grading> GradingsOf(const Dump& dump) {
  // For powers of two, c takes the place of the rounding.
  const Grading powers = {kE8M0, Rounding::kTowardZero, "rounded down to a power of two"};
  const FloatFormat& own = dump.scale_format();
  if (own == kE8M0) return {powers};
  if (own == kF32)
    return {{kF32, Rounding::kNearestEven, ""},
            powers,
            {kBf16, Rounding::kNearestEven, "rounded to bf16"},
            {kF16, Rounding::kNearestEven, "rounded to f16"}};
  return {{own, Rounding::kNearestEven, "rounded to nearest"},
          {own, Rounding::kTowardZero, "rounded down"},
          {own, Rounding::kAwayFromZero, "rounded up"},
          powers};
}

struct Law {
  const Measure* measure;
  Grading grading;
  double factor = 0;  // c, with the global scale taken out
  int64_t misses = 0;
  double floor = 0;  // smaller scales are raised to this
};

class LawFinder {
 public:
  LawFinder(const Dump& dump, const rules::Zone& zone)
      : dump_(dump), room_(dump.subject().slack + 0x1p-21) {
    constexpr int64_t kSampled = 512;
    for (int64_t block = 0; block < dump.blocks(); ++block) {
      if (zone.Has(dump.scale_site().Item(block)) && std::isnormal(dump.Largest(block)))
        blocks_.push_back(block);
    }
    sample_ = Spread(blocks_, kSampled);
  }

  const std::vector<int64_t>& blocks() const { return blocks_; }

  Span Factors(const Law& law, int64_t block, double scale) const {
    const Span before = law.grading.Before(scale, room_);
    const double size = law.measure->of(block) / dump_.Global(dump_.RowsOf(block).first);
    if (size == 0) return {0, HUGE_VAL};
    return {scale == law.floor ? 0 : before.low / size, before.high / size};
  }

  // `misses` is the share of the sample, in thousandths.
  Law Fit(Law law, const std::function<double(int64_t)>& scale_of) const {
    std::vector<Span> spans;
    spans.reserve(sample_.size());
    for (const int64_t block : sample_) spans.push_back(Factors(law, block, scale_of(block)));
    const auto [factor, count] = MostCommon(spans);
    law.factor = factor;
    law.misses = 1000 * (std::ssize(sample_) - count) / std::ssize(sample_);
    return law;
  }

  // The factor is fitted again, to every block: a sample leaves it too loose to hold them all.
  bool Holds(Law& law, const std::vector<char>& bad) const {
    std::vector<Span> spans;
    for (const int64_t block : blocks_)
      spans.push_back(Factors(law, block, dump_.StoredScale(block)));
    law.factor = MostCommon(spans).first;
    for (size_t i = 0; i < spans.size(); ++i) {
      if (bad[blocks_[i]] != 0 && !spans[i].Has(law.factor)) return false;
    }
    return true;
  }

 private:
  const Dump& dump_;
  double room_;
  std::vector<int64_t> blocks_;
  std::vector<int64_t> sample_;
};

std::string Formula(const Law& law) {
  const std::string times = law.factor < 0.5 ? fmt::format("divided by {:.3g}", 1 / law.factor)
                                             : fmt::format("times {:.3g}", law.factor);
  return fmt::format("{}{}{}", times, law.grading.words.empty() ? "" : " and ", law.grading.words);
}

Verdicts Described(const Dump& dump, const Law& law, const Law& right) {
  const Subject& subject = dump.subject();
  const double ratio = law.factor / right.factor;
  constexpr double kSame = 0.01;
  const bool same_grading = law.grading.words == right.grading.words;
  Cause cause = {
      .id = "recipe",
      .operand = subject.scales_name,
      .confirmed = true,
      .fix = fmt::format("Follow the rule of {}, or of another recipe in docs/recipes.md.",
                         dump.recipe().name)};
  if (dump.recipe().format == kNvfp4 && law.measure->words.empty() && same_grading &&
      std::abs(ratio - 1) > kSame) {
    const double divisor = 1 / dump.Global(0);
    const auto is = [&](double other) { return std::abs(ratio / other - 1) < kSame; };
    cause.id = "global-scale";
    cause.text = fmt::format(
        "The scales follow a global scale of {:.5g}, as a divisor, where {} is {:.5g}{}.",
        ratio * divisor,
        subject.has_global_scale ? std::string("the case's")
                                 : fmt::format("{}'s", dump.recipe().name),
        divisor,
        is(1 / divisor)             ? ": it is not applied"
        : is(1 / divisor / divisor) ? ": it is applied upside down"
        : is(divisor)               ? ": it is applied twice"
                                    : fmt::format(". That is {:.3g} times as much", ratio));
    cause.fix = subject.has_global_scale
                    ? "A block's scale is its largest magnitude over 6, times the divisor. "
                      "ModelOpt stores a multiplier, and vLLM its reciprocal."
                    : "If the kernel was given that scale, supply it as x_global_scale.";
    return {{cause}, {}, false, ratio};
  }
  cause.text = fmt::format(
      "Each scale is {}, {}. {} has {}{}.",
      law.measure->words.empty() ? "its block's largest magnitude" : law.measure->words,
      Formula(law), dump.recipe().name,
      law.measure->words.empty() ? "it " : "the block's own largest magnitude, ", Formula(right));
  if (same_grading && law.measure->words.empty() &&
      std::abs(std::log2(ratio) - std::round(std::log2(ratio))) < kSame &&
      std::abs(ratio - 1) > kSame)
    cause.text +=
        fmt::format(" So every scale is 2^{} times the right one.", std::round(std::log2(ratio)));
  return {.causes = {cause}, .factor = 1.0, .is_a_gain = law.measure->words.empty()};
}

}  // namespace

std::optional<Verdicts> FitScaleLaw(const Dump& dump, const rules::Zone& zone,
                                    const std::vector<char>& bad) {
  constexpr size_t kFewestBlocks = 16;  // with fewer, some law fits by chance
  constexpr int64_t kMostMisses = 20;   // in thousandths, of blocks that the fault spares
  const LawFinder finder(dump, zone);
  if (finder.blocks().size() < kFewestBlocks) return std::nullopt;
  const auto stored = [&](int64_t block) { return dump.StoredScale(block); };
  const std::vector<Grading> gradings = GradingsOf(dump);
  std::vector<Measure> measures = {{"", [&](int64_t block) { return dump.Largest(block); }}};
  AddPartsOfTheBlock(dump, measures);
  AddSeveralBlocks(dump, measures);
  std::optional<Law> right;
  for (const Grading& grading : gradings) {
    const Law law = finder.Fit({measures.data(), grading},
                               [&](int64_t block) { return dump.right_scales().values[block]; });
    if (!right || law.misses < right->misses) right = law;
  }
  for (const Measure& measure : measures) {
    for (const Grading& grading : gradings) {
      Law law = finder.Fit({&measure, grading}, stored);
      if (law.misses <= kMostMisses && finder.Holds(law, bad))
        return Described(dump, law, right.value());
    }
  }
  // Some recipes have a floor, which a factor that is far too small drives many scales into. The
  // scales above the floor then show that factor.
  const double floor = stored(std::ranges::min(finder.blocks(), {}, stored));
  const auto above = std::ranges::count_if(
      finder.blocks(), [&](int64_t block) { return stored(block) > floor && bad[block] != 0; });
  Law law = finder.Fit(
      {.measure = measures.data(), .grading = right.value().grading, .floor = floor}, stored);
  if (above < static_cast<int64_t>(kFewestBlocks) || law.misses > kMostMisses ||
      !finder.Holds(law, bad))
    return std::nullopt;
  Verdicts verdicts = Described(dump, law, right.value());
  verdicts.causes[0].text += fmt::format(" Scales below {:g} are raised to that.", floor);
  return verdicts;
}

}  // namespace fpemu::quantizer
