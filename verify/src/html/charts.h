// Plots as inline SVG.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "fpemu/verify/report.h"
#include "html/markup.h"

namespace fpemu::html {

struct Bin {
  std::string label;
  int64_t count = 0;
  std::string tip;
};

// Counts go on a logarithmic scale, so that a count of one shows beside millions.
Markup Histogram(const std::vector<Bin>& bins, std::string_view x_label);

struct Series {
  std::string name;
  std::vector<std::pair<double, double>> points;  // those that the axes cannot show are left out
  bool bold = false;
};

struct PlotStyle {
  std::string x_label;
  std::string y_label;
  bool logarithmic = false;  // both axes
};

// Nothing if there is no point to show.
Markup Plot(const std::vector<Series>& series, const PlotStyle& style);

Markup LegendEntry(std::string_view color, std::string_view text);

// The section with the picture of the whole output.
Markup ErrorMapSection(const Report& report);

}  // namespace fpemu::html
