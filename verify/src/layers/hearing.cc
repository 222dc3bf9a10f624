#include "layers/hearing.h"

#include <fmt/core.h>

#include "fpemu/formats/parallel.h"
#include "judge/comparison.h"
#include "judge/tally.h"
#include "layers/rounding.h"
#include "layers/search.h"

namespace fpemu::layers {
namespace {

// One piece under one arithmetic.
struct PieceRun {
  PieceRun(const ops::Layer& layer, const Settings& arithmetic, ops::Piece own, Engine& engine)
      : settings(arithmetic),
        piece(std::move(own)),
        context{layer, settings, piece, engine},
        trace(TraceStages(context)),
        emulated(Encoded(context, trace.back())),
        got(ops::Written::Read(layer, settings).value().Of(piece)) {}

  Evidence evidence() const { return {context, trace, emulated, got}; }

  Settings settings;
  ops::Piece piece;
  ops::Context context;
  std::vector<ops::Lines> trace;
  ops::Coded emulated;
  ops::Coded got;
};

// The whole output under one arithmetic.
struct Pass {
  Settings settings;
  std::vector<uint8_t> marks;
  judge::OutputTally tally;
  bool shows_gain = false;
  std::unique_ptr<PieceRun> only;  // kept if the layer is one piece

  int64_t misses() const { return std::ssize(marks) - tally.equal; }
};

WorstOutput Described(const PieceRun& run, int64_t i) {
  const FloatFormat& format = run.got.element;
  WorstOutput output = {
      {0, run.piece.rows[i / run.got.columns], i % run.got.columns},
      run.got.At(i),
      run.trace.back().values[i],
      run.got.codes[i],
      run.emulated.codes[i],
      std::abs(RankOfCode(format, run.got.codes[i]) - RankOfCode(format, run.emulated.codes[i]))};
  if (std::isnan(output.got + output.exact)) output.ulps = -1;
  return output;
}

judge::OutputTally TallyRow(const PieceRun& run, int64_t row, uint8_t* marks) {
  judge::OutputTally tally;
  for (int64_t c = 0, i = row * run.got.columns; c < run.got.columns; ++c, ++i) {
    const WorstOutput output = Described(run, i);
    const bool same = run.got.SameAt(run.emulated, i);
    const double error = output.got - output.exact;
    marks[c] = same ? judge::kReproduced : judge::kInexact;
    tally.equal += same ? 1 : 0;
    tally.telling += output.exact != 0 && std::isfinite(output.exact) ? 1 : 0;
    tally.matching_nans += same && std::isnan(output.got) ? 1 : 0;
    const auto badness = [](const WorstOutput& x) { return Badness(x.got, x.exact); };
    if (!same &&
        (std::ssize(tally.worst) < kWorstKept || badness(output) > badness(tally.worst.back())))
      judge::KeepWorst(tally.worst, output);
    if (!std::isfinite(error)) continue;
    ++tally.finite;
    ++tally.ulps.all[BucketOf(output.ulps)];
    tally.ulps.toward_zero[BucketOf(output.ulps)] +=
        output.ulps > 0 && std::abs(output.got) < std::abs(output.exact) ? 1 : 0;
    tally.max_ulps = std::max(tally.max_ulps, output.ulps);
    tally.max_error = std::max(tally.max_error, std::abs(error));
    tally.errors += error;
    tally.squared_errors += error * error;
    tally.squared_exact += output.exact * output.exact;
  }
  return tally;
}

class LayerHearer {
 public:
  LayerHearer(const ops::Layer& layer, Engine& engine, const Progress& progress)
      : layer_(layer), engine_(engine), progress_(progress), pieces_(Pieces(layer)) {}

  Hearing Run() {
    if (progress_) progress_("searching the arithmetic", 0);
    Search search(layer_, engine_);
    Rule(BestPass(search));
    if (!hearing_.passes() && search.Widen()) Rule(BestPass(search));
    if (!hearing_.passes()) TryWithoutRarePoints();
    return std::move(hearing_);
  }

 private:
  // A rare point can win the search by chance, where it mends what another order of a sum changed.
  void TryWithoutRarePoints() {
    using enum Point;
    Settings plainer = hearing_.arithmetic;
    Points points = plainer.Get(key::kRoundAt).value_or(Points());
    size_t dropped = 0;
    for (const Point rare : {kSquares, kMean, kRoot, kExponential, kSigmoid})
      dropped += points.erase(rare);
    if (dropped == 0 || layer_.settings.Has(key::kRoundAt) || IsLarge(layer_)) return;
    Hearing first = std::move(hearing_);
    Rule(Compare(plainer.Set(key::kRoundAt, points)));
    if (!hearing_.passes()) hearing_ = std::move(first);
  }

  void Rule(Pass pass) {
    hearing_ = {};
    hearing_.arithmetic = pass.settings;
    hearing_.marks = pass.marks;
    Report& report = hearing_.report;
    Describe(pass);
    report.verdict = Verdict::kBitExact;
    if (pass.misses() > 0) Judge(pass);
    if (const int64_t nans = ops::Written::Read(layer_, pass.settings).value().NanPadding()) {
      report.verdict = Verdict::kWrong;
      report.bound.objection = fmt::format(
          "{} scales in the padding along K are NaN. A GEMM reads them, so write zeros there",
          nans);
    }
    if (!pass.shows_gain) {
      hearing_.doubt =
          "its outputs are zero, NaN, infinite or too coarse to show a gain of 2%. Check that the "
          "inputs were filled, and that the scales keep the result in range.";
    }
    report.map = judge::MapOf(hearing_.marks, layer_.rows, layer_.columns);
  }

  void Tell(std::string_view stage, const ops::Piece& piece) const {
    if (progress_) progress_(stage, static_cast<double>(piece.rows.front()) / layer_.rows);
  }

  Pass Compare(const Settings& settings) const {
    Pass pass = {settings, std::vector<uint8_t>(layer_.rows * layer_.columns)};
    for (const ops::Piece& piece : pieces_) {
      Tell("emulating", piece);
      auto run = std::make_unique<PieceRun>(layer_, settings, piece, engine_);
      std::vector<judge::OutputTally> rows(piece.rows.size());
      ParallelFor(std::ssize(rows), [&](int64_t i, int /*thread*/) {
        rows[i] = TallyRow(*run, i, &pass.marks[piece.rows[i] * layer_.columns]);
      });
      for (const judge::OutputTally& row : rows) pass.tally.Add(row);
      if (!pass.shows_gain) {
        const ops::Coded gained = WithProvenGain(run->evidence());
        for (int64_t i = 0; i < gained.size() && !pass.shows_gain; ++i)
          pass.shows_gain = !gained.SameAt(run->emulated, i) && std::isfinite(gained.At(i));
      }
      if (pieces_.size() == 1) pass.only = std::move(run);
    }
    return pass;
  }

  // Rows that an arithmetic misses join the sample, until the search finds nothing better.
  Pass BestPass(Search& search) const {
    constexpr int kMostPasses = 6;
    Pass best = Compare(search.best());
    std::vector<uint8_t> marks = best.marks;  // of the last pass, which need not be the best
    for (int i = 1; i < kMostPasses && best.misses() > 0 && search.promising(); ++i) {
      const Settings refuted = search.best();
      const auto first = std::ranges::find(marks, judge::kInexact) - marks.begin();
      search.Refute(RowsWith(marks, judge::kInexact, first / layer_.columns),
                    first % layer_.columns);
      if (search.best().values() == refuted.values()) break;
      Pass next = Compare(search.best());
      marks = next.marks;
      if (next.misses() < best.misses()) {
        best = std::move(next);
      } else if (!search.fits_sample()) {
        break;
      }
    }
    return best;
  }

  std::vector<int64_t> RowsWith(const std::vector<uint8_t>& marks, judge::Mark mark,
                                int64_t first) const {
    std::vector<int64_t> rows;
    for (int64_t row = first; row < layer_.rows; ++row) {
      if (std::ranges::count(std::span(marks).subspan(row * layer_.columns, layer_.columns), mark) >
          0)
        rows.push_back(row);
    }
    return rows;
  }

  void Judge(Pass& pass) {
    ops::RequireOnHost(layer_);
    Report& report = hearing_.report;
    const std::vector<int64_t> missed = RowsWith(pass.marks, judge::kInexact, 0);
    const bool sums_experts = layer_.stages.back().name == "combine";
    std::vector<WorstOutput> worst;
    bool proves = false;
    for (ops::Piece piece : pieces_) {
      Tell("applying the error bound", piece);
      const auto is_exact = [&](int64_t row) { return !std::ranges::binary_search(missed, row); };
      if (std::ranges::all_of(piece.rows, is_exact)) continue;
      // Ranges are costly, so a few missed rows are taken alone.
      if (!layer_.couples_rows && !sums_experts && std::erase_if(piece.rows, is_exact) > 0)
        pass.only.reset();
      const std::unique_ptr<PieceRun> run =
          pass.only ? std::move(pass.only)
                    : std::make_unique<PieceRun>(layer_, pass.settings, piece, engine_);
      const Ruling ruling = (sums_experts ? JudgeExperts : JudgeElements)(run->evidence());
      for (int64_t i = 0; i < std::ssize(ruling.bad); ++i) {
        if (!ruling.bad[i]) continue;
        const WorstOutput output = Described(*run, i);
        hearing_.marks[output.at.row * layer_.columns + output.at.column] |= judge::kOutOfBound;
        ++report.out_of_bound;
        judge::KeepWorst(worst, output);
      }
      report.bound.name = ruling.bound;
      report.bound.hidden_fault = std::max(report.bound.hidden_fault, ruling.hidden_fault);
      if (report.bound.objection.empty()) report.bound.objection = ruling.objection;
      proves |= ruling.proves;
      hearing_.lenient |= ruling.lenient;
    }
    if (!worst.empty()) report.drift.worst = worst;
    const bool passes = report.out_of_bound == 0 && report.bound.objection.empty();
    report.verdict = passes ? Verdict::kRounding : Verdict::kWrong;
    // Rows that are reproduced in every bit rule a gain out too.
    if (passes && !proves && 2 * std::ssize(missed) > layer_.rows) {
      hearing_.doubt = fmt::format(
          "a gain of 2% on every output could pass the bound, which is {}. Declare the unit and "
          "k_slice, or use inputs of both signs.",
          report.bound.name);
    }
  }

  void Describe(const Pass& pass) {
    Report& report = hearing_.report;
    const std::optional<Problem> product = ops::SampleProduct(layer_);
    const Recipe* recipe = ops::ResultRecipe(layer_, pass.settings);
    report = {.device = engine_.device(),
              .m = layer_.rows,
              .n = layer_.columns,
              .k = layer_.experts ? layer_.experts->second.k
                   : product      ? product->k
                                  : 0,
              .a_format = std::string(product ? product->a.format.name
                                              : Info(layer_.x.dtype).format.value().name),
              .b_format = std::string(product ? product->branches.front().b.format.name : ""),
              .out_format = recipe != nullptr ? recipe->format.element : layer_.output.format,
              .outputs = std::ssize(pass.marks),
              .telling = pass.tally.telling,
              .bit_equal = pass.tally.equal,
              .drift = pass.tally.ToDrift(),
              .layer = LayerInfo{layer_.op, product.has_value()}};
    const Settings of_products = ops::ProductArithmetic(pass.settings);
    if (product) {
      report.arithmetic = {ArithmeticOf(of_products)};
      const Plan plan = MakePlan(*product, report.arithmetic.arithmetic);
      report.arithmetic.arithmetic.widen_to = plan.widened_to;
      report.arithmetic.evidence = plan.evidence;
    }
    const Settings described = pass.settings.WithoutArithmetic();
    for (const auto& [name, value] : pass.settings.values()) {
      const AnyKey own(name);
      if (name == key::kOutRecipe.name || name == key::kOutScaleLayout.name ||
          (!described.Has(own) && !of_products.Has(own))) {
        report.layer->steps.Set(name, value);
      }
    }
    if (pass.tally.matching_nans > 0) {
      report.warnings.push_back(fmt::format(
          "{} outputs are NaN, as they must be, and check nothing.", pass.tally.matching_nans));
    }
  }

  const ops::Layer& layer_;
  Engine& engine_;
  const Progress& progress_;
  std::vector<ops::Piece> pieces_;
  Hearing hearing_;
};

}  // namespace

std::vector<int64_t> Hearing::BadRows() const {
  std::vector<int64_t> rows;
  for (int64_t row = 0; row < report.m; ++row) {
    if (std::ranges::any_of(std::span(marks).subspan(row * report.n, report.n),
                            [](uint8_t own) { return (own & judge::kOutOfBound) != 0; })) {
      rows.push_back(row);
    }
  }
  return rows;
}

Hearing Hear(const ops::Layer& layer, Engine& engine, const Progress& progress) {
  return LayerHearer(layer, engine, progress).Run();
}

}  // namespace fpemu::layers
