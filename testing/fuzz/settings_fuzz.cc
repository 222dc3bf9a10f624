// A case as lines of text: KEY=VALUE is metadata, and `NAME DTYPE SHAPE` a tensor. It is resolved,
// and the corners of its output are computed, which reads the far ends of its tensors.
#include <sstream>

#include "fpemu/emu/groups.h"
#include "fpemu/emu/like.h"
#include "fpemu/emu/reference.h"
#include "fpemu/formats/files.h"
#include "harness.h"

namespace fpemu::fuzz {
namespace {

constexpr int64_t kSmall = 1 << 14;

Tensor Filled(DType dtype, const Shape& shape) {
  if (ItemCount(shape) > kSmall) Fail("too large to try");
  const files::Bytes bytes = OnHeap(std::string(ItemCount(shape) * Info(dtype).item_bytes, 0x38));
  return files::ViewOf(bytes, 0, dtype, shape);
}

Case Parse(std::string_view input) {
  TensorFile file;
  std::istringstream lines{std::string(input)};
  for (std::string line; std::getline(lines, line);) {
    if (const size_t equals = line.find('='); equals != std::string::npos) {
      file.metadata[line.substr(0, equals)] = line.substr(equals + 1);
      continue;
    }
    std::string name;
    std::string dtype;
    std::string shape;
    std::istringstream(line) >> name >> dtype >> shape;
    for (const DTypeInfo& info : DTypes()) {
      if (info.name != dtype) continue;
      file.tensors[name] = Filled(info.dtype, shape.empty() ? Shape() : ParseShape(shape));
    }
  }
  const Settings settings = Settings::FromMetadata(file.metadata);
  if (!Accepts([&] {
        if (Settings(settings.values()).values() != settings.values()) Fail("changed");
      })) {
    throw std::logic_error("a setting does not keep its one spelling");
  }
  return ApplyLike({std::move(file.tensors), settings});
}

TensorMap ComputeCorners(const Case& input) {
  const Problem problem = Resolve(input);
  const Arithmetic arithmetic = ArithmeticOf(input);
  SettingsOf(arithmetic);
  MakePlan(problem, arithmetic);
  const Position last = {problem.batch - 1, problem.m - 1, problem.n - 1};
  for (const auto& [batch, row, column] : {Position{}, last}) {
    if (problem.k > 512) break;
    uint32_t code = 0;
    MakeReferenceEngine()->Run(problem, arithmetic, {{batch, 1}, {row, 1}, {column, 1}},
                               {&code, 1});
  }
  if (problem.out) problem.out->At(last.batch, last.row, last.column);
  return {{"out", NewTensor(DTypeOf(problem.out_format), {}).tensor}};
}

void Try(std::string_view input) { ComputeOutputs(Parse(input), ComputeCorners); }

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  return Run(data, size, Try);
}

}  // namespace fpemu::fuzz
