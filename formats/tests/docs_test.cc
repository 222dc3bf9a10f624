// The tables and pictures of the manual come from the descriptors. With FPEMU_UPDATE_DOCS=1 this
// test rewrites them; otherwise it fails where they are stale.
#include <fmt/format.h>

#include <cstdlib>

#include "fpemu/formats/checkpoint.h"
#include "fpemu/formats/files.h"
#include "fpemu/formats/layout_manual.h"
#include "fpemu/formats/limits.h"
#include "helpers.h"

namespace fpemu {
namespace {

using Row = std::vector<std::string>;

std::string Table(const Row& heading, const std::vector<Row>& rows) {
  const auto line = [](const Row& row) { return fmt::format("| {} |\n", fmt::join(row, " | ")); };
  std::string text = line(heading) + line(Row(heading.size(), "---"));
  for (const Row& row : rows) text += line(row);
  return text;
}

std::string Code(std::string_view text) { return text.empty() ? "" : fmt::format("`{}`", text); }

std::string Number(double value) {
  const int exponent = std::ilogb(value);
  if (value >= 0.0625 && value < 1e6) return fmt::format("{}", value);
  return value == std::ldexp(1, exponent) ? fmt::format("2^{}", exponent)
                                          : fmt::format("{:.4g}", value);
}

template <typename Enum>
std::string Word(Enum value, const Row& words) {
  return words.at(static_cast<size_t>(value));
}

std::string FloatFormatTable() {
  std::vector<Row> rows;
  rows.reserve(kFloatFormats.size());
  for (const FloatFormat& f : kFloatFormats) {
    rows.push_back(
        {Code(f.name),
         fmt::format("{}, {}, {}", f.is_signed ? 1 : 0, f.exponent_bits, f.mantissa_bits),
         std::to_string(f.bias), Number(Decode(f, f.has_zero ? 1U << f.padding_bits : 0)),
         Number(MaxFinite(f)),
         Word(f.specials, {"none", "NaN: all ones", "NaN in place of -0", "infinities and NaNs"}),
         Code(Info(DTypeOf(f)).name)});
  }
  return Table({"Name", "Sign, exponent, mantissa bits", "Bias", "Smallest", "Largest",
                "Special codes", "Stored as"},
               rows);
}

std::string Fp4Table() {
  Row codes = {"Code"};
  Row values = {"Value"};
  for (int code = 0; code < 16; ++code) {
    codes.push_back(fmt::format("{:X}", code));
    values.push_back(fmt::format("{:g}", Decode(kE2M1, code)));
  }
  return Table(codes, {values});
}

std::string BlockFormatTable() {
  std::vector<Row> rows;
  for (const BlockFormat& f : kBlockFormats) {
    if (!f.scaled()) continue;
    rows.push_back({Code(f.name), Code(f.element.name), Code(f.scale.name), std::to_string(f.block),
                    fmt::format("{}", CodeBits(f.element) + 8.0 / f.block)});
  }
  return Table({"Name", "Element", "Scale", "Elements in a block", "Bits for an element"}, rows);
}

std::string Ties(const Recipe& recipe) {
  return Word(recipe.element.tie, {"even", "away", "to zero"});
}

std::string Sign(const Recipe& recipe) {
  return Word(recipe.element.sign, {"as y", "y < 0", "T(y) < 0", "y <= 0", "never -0"});
}

std::string RecipeSources() {
  std::vector<Row> rows;
  for (const Recipe& r : Recipes())
    rows.push_back({Code(r.name), std::string(r.format.name), std::string(r.summary)});
  return Table({"Recipe", "Format", "Gives the bytes of"}, rows);
}

std::string MxTable() {
  std::vector<Row> rows;
  for (const Recipe& r : Recipes()) {
    if (r.format.scale != kE8M0) continue;
    const bool can_overflow = r.mx.t.text == "a" && r.mx.exponent != ExponentRule::kFloor;
    rows.push_back({Code(r.name), Code(r.mx.t.text),
                    Word(r.mx.exponent,
                         {"down", "up from 1.75", "up from 1.5", "up", "log2, down", "log2, up"}),
                    std::to_string(r.mx.subtract), can_overflow ? std::to_string(r.mx.top) : "",
                    Word(r.mx.tiny, {"", "byte 0 up to 2^-127", "zeroed at byte 0"}), Ties(r),
                    Sign(r)});
  }
  return Table({"Recipe", "t", "Rounded", "Less", "Top", "Tiny blocks", "Ties", "Negative if"},
               rows);
}

std::string NvTable() {
  std::vector<Row> rows;
  for (const Recipe& r : Recipes()) {
    if (r.format != kNvfp4) continue;
    const NvRules& nv = r.nv;
    Row notes;
    if (nv.lowest != 0) notes.push_back("t at least " + Number(nv.lowest));
    if (nv.if_zero != 0) notes.push_back("s = 0 becomes " + Number(nv.if_zero));
    if (nv.ggml_rounding) notes.emplace_back("ggml's rounding of s");
    if (nv.tile_rows > 1) notes.push_back(fmt::format("a over {} rows", nv.tile_rows));
    if (nv.hadamard) notes.emplace_back("Hadamard");
    if (nv.four_over_six != FourOverSix::kNo) notes.emplace_back("four over six");
    rows.push_back({Code(r.name), Code(nv.g.text), Code(nv.t.text),
                    Code(fmt::format("x {} ({})", nv.divides ? '/' : '*', nv.factor.text)), Ties(r),
                    Sign(r), nv.form == GlobalForm::kNone ? "" : FormName(nv.form),
                    fmt::format("{}", fmt::join(notes, "; "))});
  }
  return Table({"Recipe", "g", "t", "y", "Ties", "Negative if", "Keeps", "Also"}, rows);
}

std::string VariantTable() {
  std::vector<Row> rows;
  for (const Recipe* r : AllRecipes()) {
    if (r->of.empty() || r->has_float_scales()) continue;
    const bool nv = r->format == kNvfp4;
    rows.push_back(
        {Code(r->name), Code(r->of), std::string(r->summary),
         Code(nv ? r->nv.t.text : r->mx.t.text),
         nv ? Code(fmt::format("x {} ({})", r->nv.divides ? '/' : '*', r->nv.factor.text)) : ""});
  }
  return Table({"Form", "Of", "What it is", "t", "y"}, rows);
}

std::string FloatScaleTable() {
  const auto size = [](int64_t count) { return count == kWhole ? "all" : std::to_string(count); };
  std::vector<Row> rows;
  for (const Recipe* r : AllRecipes()) {
    if (!r->has_float_scales()) continue;
    const FloatScaleRules& rules = r->floats;
    rows.push_back({Code(r->name), std::string(r->summary), Code(r->of),
                    fmt::format("{} x {}", size(rules.rows), size(rules.columns)),
                    Code(rules.t.text),
                    Code(fmt::format("x {} ({})", rules.divides ? '/' : '*', rules.factor.text))});
  }
  return Table({"Recipe", "What it is", "Form of", "One scale for", "t", "y"}, rows);
}

// The error of each recipe of a format, and how many of its scales and codes differ from others'.
std::string Disagreement(const BlockFormat& format, const Row& references) {
  constexpr int kTensors = 8;
  std::map<std::string_view, std::vector<double>> sums;
  for (int seed = 1; seed <= kTensors; ++seed) {
    const Tensor x = Gaussian(DType::kBf16, {256, 512}, seed);
    const std::vector<double> values = Values(x);
    const auto count = static_cast<double>(kTensors * values.size());
    for (const Recipe& recipe : Recipes()) {
      if (recipe.format != format || recipe.nv.hadamard) continue;
      std::vector<double>& sum = sums[recipe.name];
      sum.resize(2 + 2 * references.size());
      const Quantized ours = Quantize(x, recipe);
      const Tensor back = Dequantize(ours);
      for (size_t i = 0; i < values.size(); ++i) {
        const double error = reinterpret_cast<const float*>(back.data)[i] - values[i];
        sum[0] += error * error;
        sum[1] += values[i] * values[i];
      }
      for (size_t r = 0; r < references.size(); ++r) {
        const Quantized theirs = Quantize(x, FindRecipe(references[r]));
        for (size_t i = 0; i < values.size(); ++i) {
          const int a = ours.codes.data[i / 2] >> i % 2 * 4 & 15;
          const int b = theirs.codes.data[i / 2] >> i % 2 * 4 & 15;
          const size_t block = i / format.block;
          if (ours.scales.data[block] != theirs.scales.data[block]) sum[2 + 2 * r] += 100 / count;
          if (a != b && ((a | b) & 7) != 0) sum[3 + 2 * r] += 100 / count;
        }
      }
    }
  }
  Row heading = {"Recipe", "Error"};
  for (const std::string& name : references) heading.push_back("Against " + Code(name));
  std::vector<Row> rows;
  for (const Recipe& recipe : Recipes()) {
    if (!sums.contains(recipe.name)) continue;
    const std::vector<double>& sum = sums[recipe.name];
    Row& row = rows.emplace_back(
        Row{Code(recipe.name), fmt::format("{:.2f}%", 100 * std::sqrt(sum[0] / sum[1]))});
    for (size_t i = 2; i < sum.size(); i += 2) {
      row.push_back(sum[i] + sum[i + 1] == 0 ? "same"
                                             : fmt::format("{:.2f}%, {:.2f}%", sum[i], sum[i + 1]));
    }
  }
  return Table(heading, rows);
}

std::string LayoutTable() {
  const auto rule = [](const Multiple& m) {
    return m.of == 1 ? "" : fmt::format("{} {}", m.pads ? "pads to" : "needs", m.of);
  };
  std::vector<Row> rows;
  for (const Layout& l : Layouts()) {
    const bool pads = l.rows.pads || l.columns.pads;
    rows.push_back({Code(l.name), Word(l.use, {"both", "scales", "data", "float scales"}),
                    Code(l.digits), rule(l.rows), rule(l.columns),
                    !pads    ? ""
                    : l.fill ? std::to_string(*l.fill)
                             : "undefined",
                    Code(l.stored_shape), std::string(l.summary)});
  }
  return Table({"Name", "For", "Digits", "Rows", "Columns", "Padding", "Shape", "Used by"}, rows);
}

std::string ConventionTable() {
  const auto name = [](std::string_view ending) {
    return ending.empty() ? "" : fmt::format("`P{}`", ending);
  };
  std::vector<Row> rows;
  for (const auto& table : {Conventions(), ReadOnlyConventions()}) {
    for (const Convention& c : table) {
      rows.push_back(
          {Code(c.name), name(c.codes), c.scales.empty() ? "with the codes" : name(c.scales),
           c.global.empty() ? "" : fmt::format("{}, a {}", name(c.global), FormName(c.form)),
           name(c.input_global), Code(c.nvfp4_recipe), Code(c.mxfp4_recipe)});
    }
  }
  return Table({"Convention", "Codes", "Block scales", "Global scale", "For activations",
                "NVFP4 by", "MXFP4 by"},
               rows);
}

std::string LimitTable() {
  return Table(
      {"What", "Limit"},
      {{"A JSON header, a pickle or GGUF metadata",
        fmt::format("{} MB", kMaxHeaderBytes / 1'000'000)},
       {"The header of a `.npy`", fmt::format("{} KiB", kMaxNpyHeaderBytes >> 10)},
       {"Values in a JSON text or a pickle",
        fmt::format("{} million", kMaxHeaderValues / 1'000'000)},
       {"Values of a pickle, counted as often as its containers repeat them",
        fmt::format("{} for each of its bytes", kMaxValuesPerPickleByte)},
       {"Nesting", fmt::format("{} levels", kMaxNesting)},
       {"Dimensions of a tensor", std::to_string(kMaxRank)},
       {"Tensors, or GGUF metadata entries, in one file", std::to_string(kMaxTensors)},
       {"Shards of a model", std::to_string(kMaxShards)},
       {"A tensor's name", fmt::format("{} bytes", kMaxNameBytes)},
       {"What a compressed archive unpacks to, or the views of a `.pt` add to their storages",
        fmt::format("{} GiB", kMaxUnpackedBytes >> 30)}});
}

void Keep(const std::string& file, const std::string& text) {
  const std::filesystem::path path = testing::SourcePath("docs/" + file);
  if (std::getenv("FPEMU_UPDATE_DOCS") != nullptr) WriteTextFile(path, text);
  const bool current = Contents(path) == text;
  CHECK_MESSAGE(current, "docs/", file, " is stale: run formats_test with FPEMU_UPDATE_DOCS=1");
}

// Each part stands between <!-- generated: NAME --> and <!-- end -->.
void KeepParts(const std::string& file, const std::map<std::string, std::string>& parts) {
  std::string page = Contents(testing::SourcePath("docs/" + file));
  for (const auto& [name, text] : parts) {
    const std::string marker = fmt::format("<!-- generated: {} -->\n", name);
    const size_t start = page.find(marker);
    const size_t end = page.find("<!-- end -->", start);
    REQUIRE_MESSAGE(end != std::string::npos, file, " lacks the part ", marker);
    page.replace(start, end - start, fmt::format("{}\n{}\n", marker, text));
  }
  Keep(file, page);
}

TEST_CASE("the tables and pictures of the manual are current") {
  KeepParts("formats.md",
            {{"floats", FloatFormatTable()}, {"fp4", Fp4Table()}, {"blocks", BlockFormatTable()}});
  KeepParts(
      "recipes.md",
      {{"sources", RecipeSources()},
       {"mx", MxTable()},
       {"nv", NvTable()},
       {"variants", VariantTable()},
       {"float-scales", FloatScaleTable()},
       {"mx-disagreement",
        Disagreement(kMxfp4, {"mx_torchao_floor", "mx_aiter_even", "mx_torchao_rceil"})},
       {"nv-disagreement", Disagreement(kNvfp4, {"nv_te", "nv_modelopt", "nv_torchao_single"})}});
  const LaidOutMatrix blocked{FindLayout("blocked_128x4"), 300, 10};
  KeepParts("layouts.md",
            {{"layouts", LayoutTable()},
             {"example",
              fmt::format(
                  "```console\n$ fpemu layout blocked_128x4 --shape 300x10\n{}"
                  "$ fpemu layout blocked_128x4 --shape 300x10 --where 37,5 --offset 22\n{}{}```\n",
                  DescribeLayout(blocked), DescribeElement(blocked, {37, 5}),
                  DescribeOffset(blocked, 22))}});
  KeepParts("checkpoints.md", {{"conventions", ConventionTable()}});
  KeepParts("files.md", {{"limits", LimitTable()}});
  for (const LaidOutMatrix& matrix :
       {blocked, {FindLayout("aiter_scale"), 70, 20}, {FindLayout("aiter_data_16x16"), 48, 64}}) {
    Keep(fmt::format("images/{}.svg", matrix.layout.name), DrawLayout(matrix));
  }
}

TEST_CASE("every layout's picture shows a byte at its offset, for small and huge matrices") {
  for (const Layout& layout : Layouts()) {
    for (const int64_t size : {1, 1 << 20}) {
      INFO(layout.name, " ", size);
      const LaidOutMatrix matrix{layout, Padded(layout.rows, size + 1),
                                 Padded(layout.columns, size + 1)};
      const std::string svg = DrawLayout(matrix);
      CHECK(svg.size() < 200'000);
      const int64_t offset = Place(layout, matrix.rows, matrix.columns).Offset(0, 1, 1);
      CHECK(svg.find(">1,1</text>") != std::string::npos);
      CHECK(svg.find(fmt::format(">{}</text>", offset)) != std::string::npos);
    }
  }
}

}  // namespace
}  // namespace fpemu
