#include "files/tensor_writer.h"

#include <zlib.h>

#include <stdexcept>

#include "files/zip.h"
#include "fpemu/formats/files.h"
#include "fpemu/formats/names.h"

namespace fpemu::files {

std::vector<TensorHeading> HeadingsOf(const TensorMap& tensors) {
  std::vector<TensorHeading> headings;
  for (const auto& [name, tensor] : tensors) headings.push_back({name, tensor.dtype, tensor.shape});
  return headings;
}

void FailNameTaken(const std::string& name) {
  Fail("the output would have two tensors called \"{}\". Rename one in the input.", name);
}

void FilePlan::Place(const TensorHeading& tensor, int64_t start) {
  CheckName(tensor.name);
  CheckRank(tensor.shape.size());
  CheckTensorCount(ranges.size() + 1);
  if (!ranges.emplace(tensor.name, Range{start, tensor.byte_count()}).second) {
    FailNameTaken(tensor.name);
  }
}

std::string ExtensionOf(const std::filesystem::path& path) {
  return CanonicalName(path.extension().string());
}

bool NamesTensorFile(const std::filesystem::path& path) {
  static const std::set<std::string> kExtensions = {".safetensors", ".npy", ".npz", ".pt",
                                                    ".pth",         ".bin", ".gguf"};
  return kExtensions.contains(ExtensionOf(path));
}

FilePlan PlanFile(const std::filesystem::path& path, const std::vector<TensorHeading>& tensors,
                  const Metadata& metadata) {
  const std::string extension = ExtensionOf(path);
  if (extension == ".gguf") return PlanGguf(tensors, metadata);
  if (extension == ".pt" || extension == ".pth") return PlanTorch(tensors, metadata);
  if (extension == ".npz") {
    std::vector<ZipMember> members;
    members.reserve(tensors.size());
    for (const TensorHeading& tensor : tensors) {
      members.push_back({tensor.name + ".npy", NpyHeader(tensor), tensor});
    }
    return PlanZip(std::move(members));
  }
  if (extension != ".npy" && extension != ".bin") return PlanSafetensors(tensors, metadata);
  if (tensors.size() != 1) {
    Fail("a {} file holds one tensor, but there are {}. Write .safetensors, .npz or .pt instead.",
         extension, tensors.size());
  }
  FilePlan plan{extension == ".npy" ? NpyHeader(tensors[0]) : ""};
  plan.Place(tensors[0], std::ssize(plan.header));
  return plan;
}

TensorWriter::TensorWriter(OutputFile& output, FilePlan plan,
                           std::function<void(int64_t)> on_written)
    : output_(output), plan_(std::move(plan)), on_written_(std::move(on_written)) {
  output_.Write(0, plan_.header);
}

void TensorWriter::Append(const std::string& name, const Tensor& part) {
  constexpr size_t kBytesAtOnce = 64 << 20;
  FilePlan::Range& range = plan_.ranges.at(name);
  const Tensor contiguous = Contiguous(part);
  for (std::span<const uint8_t> rest = contiguous.bytes(); !rest.empty();) {
    const std::span<const uint8_t> bytes = rest.first(std::min(rest.size(), kBytesAtOnce));
    output_.Write(range.start + range.written, bytes);
    if (plan_.needs_crc) range.crc = crc32_z(range.crc, bytes.data(), bytes.size());
    range.written += std::ssize(bytes);
    rest = rest.subspan(bytes.size());
    if (on_written_) on_written_(std::ssize(bytes));
  }
}

void TensorWriter::Finish() {
  for (const auto& [name, range] : plan_.ranges) {
    if (range.written != range.size) throw std::logic_error(name + " was not written as planned");
  }
  if (plan_.finish) plan_.finish(output_, plan_.ranges);
}

void WriteWhole(const std::filesystem::path& path, const FilePlan& plan, const TensorMap& tensors) {
  std::multimap<int64_t, std::string> in_order;  // so that a pipe can take it
  for (const auto& [name, range] : plan.ranges) in_order.emplace(range.start, name);
  OutputFile output(path);
  TensorWriter writer(output, plan);
  for (const auto& [start, name] : in_order) writer.Append(name, tensors.at(name));
  writer.Finish();
  output.Commit();
}

}  // namespace fpemu::files

namespace fpemu {

void WriteTensors(const std::filesystem::path& path, const TensorFile& file) {
  const auto plan = [&] {
    return files::PlanFile(path, files::HeadingsOf(file.tensors), file.metadata);
  };
  files::WriteWhole(path, files::About("cannot write " + path.string(), plan), file.tensors);
}

void WriteTextFile(const std::filesystem::path& path, std::string_view text) {
  files::OutputFile output(path);
  output.Write(0, text);
  output.Commit();
}

}  // namespace fpemu
