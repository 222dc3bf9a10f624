#include "html/charts.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "text.h"

namespace fpemu::html {
namespace {

constexpr std::array kColors = {"#2563eb", "#ea580c", "#059669", "#9333ea", "#db2777",
                                "#0891b2", "#a16207", "#64748b", "#65a30d", "#0f172a"};

constexpr int kWidth = 496;
constexpr int kHeight = 240;
constexpr int kLeft = 58;
constexpr int kTop = 10;
constexpr int kBottom = kHeight - 38;

// Takes values to pixels. With a base, it is logarithmic and has its ticks at the base's powers.
class Scale {
 public:
  Scale(double low, double high, double base, double from, double to)
      : base_(base), from_(from), to_(to) {
    const double span = Warp(high) - Warp(low);
    if (base == 0 && span > 0) {
      step_ = std::pow(10, std::floor(std::log10(span / 2)));
      for (const double factor : {2.0, 2.5, 2.0}) step_ *= span / step_ > 7 ? factor : 1;
    }
    step_ = base == 0 ? step_ : std::max(1.0, std::ceil(span / 8));
    low_ = std::floor(Warp(low) / step_ + 1e-9) * step_;
    high_ = std::max(std::ceil(Warp(high) / step_ - 1e-9) * step_, low_ + step_);
  }

  double operator()(double value) const {
    return from_ + (Warp(value) - low_) / (high_ - low_) * (to_ - from_);
  }

  std::vector<double> Ticks() const {
    std::vector<double> ticks;
    for (int i = 0; i <= std::lround((high_ - low_) / step_); ++i)
      ticks.push_back(base_ == 0 ? low_ + i * step_ : std::pow(base_, low_ + i * step_));
    return ticks;
  }

 private:
  double Warp(double value) const { return base_ == 0 ? value : std::log(value) / std::log(base_); }

  double base_;
  double from_;
  double to_;
  double step_ = 1;
  double low_ = 0;
  double high_ = 1;
};

Markup TickBelow(double x, std::string_view label) {
  return Format(R"(<text x="{:.1f}" y="{}" text-anchor="middle">{}</text>)", x, kBottom + 15,
                label);
}

Markup Frame(const PlotStyle& style, const Scale& y, double least_tick, const Markup& content) {
  Markup grid;
  for (const double tick : y.Ticks()) {
    if (tick < least_tick) continue;
    grid += Format(R"(<path d="M{0} {1:.1f}H{2}" stroke="#e2e8f0"/>)"
                   R"(<text x="{3}" y="{1:.1f}" dy="4" text-anchor="end">{4:.5g}</text>)",
                   kLeft, y(tick), kWidth - 16, kLeft - 6, tick);
  }
  return Format(R"svg(<svg class="chart" viewBox="0 0 {0} {1}" role="img" aria-label="{4} by {3}">
{2}<text x="{5}" y="{1}" dy="-4" text-anchor="middle">{3}</text>
<text transform="translate(10 {6}) rotate(-90)" text-anchor="middle">{4}</text>{7}</svg>)svg",
                kWidth, kHeight, grid, style.x_label, style.y_label, (kLeft + kWidth) / 2,
                (kTop + kBottom) / 2, content);
}

}  // namespace

Markup LegendEntry(std::string_view color, std::string_view text) {
  return Format("<span><i style=\"background:{}\"></i>{}</span>", color, text);
}

Markup Histogram(const std::vector<Bin>& bins, std::string_view x_label) {
  const PlotStyle style = {std::string(x_label), "count"};
  int64_t most = 10;
  for (const Bin& bin : bins) most = std::max(most, bin.count);
  const Scale y(0.1, static_cast<double>(most), 10, kBottom, kTop);
  const double pitch = (kWidth - 16.0 - kLeft) / std::max<int64_t>(std::ssize(bins), 6);
  const auto labelled = static_cast<size_t>(std::ceil(34 / pitch));
  Markup bars;
  for (size_t i = 0; i < bins.size(); ++i) {
    const double x = kLeft + pitch * static_cast<double>(i);
    if (i % labelled == 0) bars += TickBelow(x + pitch / 2, bins[i].label);
    if (bins[i].count == 0) continue;
    const double top = y(static_cast<double>(bins[i].count));
    bars += Format(R"(<rect x="{:.1f}" y="{:.1f}" width="{:.1f}" height="{:.1f}" fill="{}">)"
                   "<title>{}</title></rect>",
                   x + pitch * 0.1, top, pitch * 0.8, kBottom - top, kColors[0], bins[i].tip);
  }
  return Frame(style, y, 0.5, bars);
}

Markup Plot(const std::vector<Series>& series, const PlotStyle& style) {
  std::vector<Series> shown = series;
  std::vector<double> xs;
  std::vector<double> ys;
  for (Series& one : shown) {
    std::erase_if(one.points, [&](const auto& point) {
      return !std::isfinite(point.second) || (style.logarithmic && point.second <= 0);
    });
    for (const auto& [x, y] : one.points) {
      xs.push_back(x);
      ys.push_back(y);
    }
  }
  if (xs.empty()) return {};
  const Scale x(std::ranges::min(xs), std::ranges::max(xs), style.logarithmic ? 2 : 0, kLeft,
                kWidth - 16);
  const Scale y(std::ranges::min(ys), std::ranges::max(ys), style.logarithmic ? 10 : 0, kBottom,
                kTop);
  Markup content;
  for (const double tick : x.Ticks()) {
    if (std::abs(tick - std::round(tick)) < 1e-6)
      content += TickBelow(x(tick), Grouped(std::llround(tick)));
  }
  Markup legend;
  for (size_t i = 0; i < shown.size(); ++i) {
    const char* color = kColors[i % kColors.size()];
    std::string line;
    std::string dots;
    for (const auto& point : shown[i].points) {
      const std::string at = fmt::format("{:.1f} {:.1f}", x(point.first), y(point.second));
      line.append(line.empty() ? "M" : "L").append(at);
      dots += fmt::format("M{}h0", at);
    }
    content += Format(R"(<g fill="none" stroke="{}" stroke-linecap="round"><title>{}</title>)"
                      R"(<path d="{}" stroke-width="{}"/><path d="{}" stroke-width="{}"/></g>)",
                      color, shown[i].name, line, shown[i].bold ? 3 : 1.25, dots,
                      shown[i].bold                 ? 8
                      : shown[i].points.size() > 30 ? 3
                                                    : 5);
    legend += LegendEntry(color, shown[i].name);
  }
  return Format("{}<div class=legend>{}</div>", Frame(style, y, -HUGE_VAL, content), legend);
}

}  // namespace fpemu::html
