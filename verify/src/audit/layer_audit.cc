#include "audit/layer_audit.h"

#include "audit/tolerance_test.h"
#include "fpemu/formats/error.h"
#include "layers/diagnosis/faults.h"
#include "layers/search.h"

namespace fpemu::audit {
namespace {

// A fault that no other reading of the tensors gives: a change to the values after some stage.
struct Damage {
  Cause cause;
  std::string_view after;  // the stage's name; empty for the last one
  std::function<void(const ops::Context&, ops::Lines&)> change;
};

std::vector<Damage> DamagesOf(const ops::Layer& layer) {
  const auto times = [](float gain) {
    return [gain](const ops::Context&, ops::Lines& lines) {
      for (float& value : lines.values) value *= gain;
    };
  };
  const auto without_tail = [](const ops::Context&, ops::Lines& lines) {
    for (int64_t line = 0; line < lines.count; ++line)
      std::ranges::fill(lines[line].last(std::min<int64_t>(32, lines.width / 2)), 0);
  };
  std::vector<Damage> damages = {
      {{.id = "global-scale", .text = "The result is 2% too large."}, "", times(1.02F)},
      {{.id = "power-of-two", .text = "The result is twice the right one."}, "", times(2)},
      {{.id = "unwritten", .operand = layer.output.name, .text = "The last row holds zeros."},
       "",
       [](const ops::Context& context, ops::Lines& lines) {
         if (context.piece.rows.back() == context.layer.rows - 1)
           std::ranges::fill(lines[lines.count - 1], 0);
       }},
      {{.id = "unwritten",
        .operand = layer.output.name,
        .text = "Each row ends in a block of zeros."},
       "",
       without_tail}};
  if (layer.experts) {
    damages.push_back({{.id = "k-range", .text = "The second GEMM loses its last block of K."},
                       "gate",
                       without_tail});
  }
  return damages;
}

class LayerAuditor {
 public:
  LayerAuditor(const Case& input, const Tolerance& tolerance, Engine& engine)
      : layer_(ops::ResolveLayer(input)), engine_(engine), report_{tolerance} {
    settings_ = ops::WithDefaults(layer_);
    if (layer_.output.quantized && layer_.output.codes && layer_.op != Op::kQuantize)
      settings_ = layers::Search(layer_, engine).best();
    for (const ops::Piece& piece : Pieces(layer_)) right_.push_back(Stored(layer_, piece));
    report_.outputs = layer_.rows * layer_.columns;
    report_.tries_inputs = false;
  }

  const ops::Layer& layer() const { return layer_; }
  const AuditReport& report() const { return report_; }

  void Try(const ops::Layer& faulty, const Cause& cause) {
    ++report_.tried;
    ToleranceTest test(report_.tolerance);
    const std::vector<ops::Piece> pieces = Pieces(layer_);
    for (size_t p = 0; p < pieces.size() && (report_.tolerance.cosine || test.Passes()); ++p) {
      const ops::Coded got = Stored(faulty, pieces[p]);
      for (int64_t i = 0; i < got.size(); ++i)
        test.Add(got.At(i), right_[p].At(i), right_[p].At(i));
    }
    if (test.Passes())
      report_.unnoticed.push_back(
          {cause.id, cause.operand, cause.text, test.changed, test.max_error});
  }

 private:
  ops::Coded Stored(const ops::Layer& layer, const ops::Piece& piece) const {
    const Settings settings = Settings(settings_).Update(layer.settings);
    const ops::Context context = {layer, settings, piece, engine_};
    ops::Coded coded = Encoded(context, RunStages(context));
    // The test dequantizes with the right global scale, whichever the kernel took.
    for (size_t i = 0; i < coded.global_scales.size(); ++i)
      coded.global_scales[i] = layer_.output.global_scales[piece.rows[i]];
    return coded;
  }

  ops::Layer layer_;
  Engine& engine_;
  Settings settings_;
  std::vector<ops::Coded> right_;
  AuditReport report_;
};

}  // namespace

AuditReport AuditLayer(const Case& input, const Tolerance& tolerance, Engine& engine,
                       const Progress& progress) {
  LayerAuditor auditor(input, tolerance, engine);
  const std::vector<layers::Fault> faults = layers::FaultsOf(input, auditor.layer());
  for (size_t i = 0; i < faults.size(); ++i) {
    if (progress)
      progress("trying faults", static_cast<double>(i) / static_cast<double>(faults.size()));
    if (!faults[i].common) continue;
    Case changed = input;
    faults[i].apply(changed);
    std::optional<ops::Layer> faulty;
    try {
      faulty = ops::ResolveLayer(changed);
    } catch (const Error&) {
      continue;  // the fault does not suit these tensors
    }
    auditor.Try(*faulty, faults[i].cause);
  }
  for (const Damage& damage : DamagesOf(auditor.layer())) {
    ops::Layer faulty = auditor.layer();
    ops::Stage& stage = damage.after.empty()
                            ? faulty.stages.back()
                            : *std::ranges::find(faulty.stages, damage.after, &ops::Stage::name);
    stage.run = [&damage, run = stage.run](const ops::Context& context, const ops::Lines& before) {
      ops::Lines lines = run(context, before);
      damage.change(context, lines);
      return lines;
    };
    auditor.Try(faulty, damage.cause);
  }
  return auditor.report();
}

}  // namespace fpemu::audit
