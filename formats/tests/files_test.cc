#include "fpemu/formats/files.h"

#include <fmt/core.h>

#include "crafted.h"
#include "files/output_file.h"
#include "fpemu/formats/safetensors.h"
#include "helpers.h"

namespace fpemu {
namespace {

namespace fs = std::filesystem;
using testing::ErrorOf;
using testing::ScratchFolder;

std::string Safetensors(const std::string& header, size_t data_bytes) {
  return crafted::Sized(header) + std::string(data_bytes, 'x');
}

std::string ErrorReading(const std::string& contents) {
  const ScratchFolder folder;
  WriteTextFile(folder / "file", contents);
  return ErrorOf([&] { ReadTensors(folder / "file"); });
}

TensorFile Sample() {
  return {{{"a", Permute(RandomBytes(DType::kF32, {3, 5}), {1, 0})},
           {"b.c", RandomBytes(DType::kBf16, {2, 3, 7})},
           {"empty", RandomBytes(DType::kF16, {0, 4})},
           {"odd", RandomBytes(DType::kI8, {3})}},
          {{"unit", "hopper"}}};
}

TEST_CASE("what is written is read back, in every kind of file") {
  const ScratchFolder folder;
  const TensorFile sample = Sample();
  for (const char* name : {"x.safetensors", "x.npz", "x.pt", "x.gguf", "no_extension"}) {
    INFO(std::string(name));
    WriteTensors(folder / name, sample);
    const TensorFile read = ReadTensors(folder / name);
    REQUIRE(read.tensors.size() == sample.tensors.size());
    for (const auto& [key, tensor] : sample.tensors) {
      CHECK(Describe(read.tensors.at(key)) == Describe(tensor));
      CHECK(SameBytes(read.tensors.at(key), tensor));
    }
    CHECK(read.metadata.contains("unit") == (name != std::string("x.npz")));
  }
  for (const DTypeInfo& info : DTypes()) {
    const Tensor tensor = RandomBytes(info.dtype, {2, 6});
    for (const char* name : {"one.safetensors", "one.pt", "one.npy"}) {
      WriteTensors(folder / name, {{{"one", tensor}}});
      const Tensor read = ReadTensors(folder / name).tensors.at("one");
      CHECK((SameBytes(read, tensor) && read.shape == tensor.shape));
      if (name != std::string("one.npy")) CHECK(read.dtype == info.dtype);
    }
  }
  CHECK_CONTAINS(ErrorOf([&] { WriteTensors(folder / "x.npy", sample); }), "holds one tensor");
}

TEST_CASE("a file cut anywhere is refused, and one with any byte changed is refused or read") {
  const ScratchFolder folder;
  for (const char* name : {"x.safetensors", "x.npz", "x.pt", "x.gguf", "a.npy"}) {
    INFO(std::string(name));
    const TensorFile sample = name[0] == 'a' ? TensorFile{{*Sample().tensors.begin()}} : Sample();
    WriteTensors(folder / name, sample);
    const std::string whole = Contents(folder / name);
    const auto error_reading = [&](const std::string& contents) {
      std::ofstream(folder / "changed", std::ios::binary) << contents;
      return ErrorOf([&] {
        for (const auto& [key, tensor] : ReadTensors(folder / "changed").tensors) {
          if (tensor.items() < 1000) Contiguous(tensor);
        }
      });
    };
    // GGUF ends in padding, which a reader does not need.
    for (size_t size = 1; size + (name[2] == 'g' ? 32 : 0) < whole.size(); size += 3) {
      CHECK_CONTAINS(error_reading(whole.substr(0, size)), "truncated");
    }
    for (size_t i = 0; i < whole.size(); ++i) {
      std::string changed = whole;
      changed[i] = static_cast<char>(changed[i] ^ (i % 2 == 0 ? 0xFF : 0x01));
      const std::string error = error_reading(changed);
      if (!error.empty()) CHECK_CONTAINS(error, "changed: ");
    }
  }
}

TEST_CASE("files that are not what they should be are named for what they are") {
  CHECK_CONTAINS(ErrorReading(""), "is empty");
  CHECK_CONTAINS(ErrorReading("version https://git-lfs.github.com/spec/v1\noid"),
                 "Git LFS pointer");
  CHECK_CONTAINS(ErrorReading("1.5, 2.5, 3.5, 4.5\n"), "raw bytes");
  CHECK_CONTAINS(ErrorOf([] { ReadTensors("no/such/file"); }), "No such file");
  const auto entry = [](const char* dtype, const char* shape, const char* offsets) {
    return fmt::format(R"({{"dtype":"{}","shape":{},"data_offsets":{}}})", dtype, shape, offsets);
  };
  const auto error = [&](const std::string& entries, size_t bytes) {
    return ErrorReading(Safetensors(fmt::format(R"({{"a":{}}})", entries), bytes));
  };
  CHECK(error(entry("F32", "[2]", "[0,8]"), 8).empty());
  CHECK_CONTAINS(error(entry("F32", "[3]", "[0,8]"), 8), "needs 12 bytes");
  CHECK_CONTAINS(error(entry("F32", "[2]", "[0,8]"), 9), "follow its last tensor");
  CHECK_CONTAINS(error(entry("F32", "[2]", "[4,12]"), 12), "gap");
  CHECK_CONTAINS(error(entry("U8", "[2]", "[0,2]") + R"(,"b":)" + entry("U8", "[2]", "[1,3]"), 3),
                 "overlaps");
  CHECK_CONTAINS(error(entry("F33", "[2]", "[0,8]"), 8), "dtype \"F33\"");
  CHECK_CONTAINS(error(entry("F4", "[3]", "[0,2]"), 2), "even");
  CHECK_CONTAINS(error(entry("U8", "[-1]", "[0,2]"), 2), "list of sizes");
  CHECK_CONTAINS(error(entry("U8", "[4294967296,4294967296]", "[0,0]"), 0), "no tensor can have");
}

TEST_CASE("arguments supply, rename and retype tensors") {
  const ScratchFolder folder;
  const std::string file = folder / "a=b:c.safetensors";
  const TensorFile sample = Sample();
  WriteSafetensors(file, sample);
  const TensorFile renamed = ReadTensorSources({file, "out=" + file + ":a"});
  CHECK((renamed.tensors.contains("out") && !renamed.tensors.contains("a")));
  CHECK(renamed.metadata.at("unit") == "hopper");
  CHECK(ReadTensorSources({"odd=" + file}).tensors.size() == 1);
  CHECK(Describe(ReadTensorSources({"x=" + file + ":odd:e4m3"}).tensors.at("x")) == "F8_E4M3 [3]");
  CHECK_CONTAINS(ErrorOf([&] { ReadTensorSources({"x=" + file + ":a:bf16"}); }), "no integer view");
  CHECK_CONTAINS(ErrorOf([&] { ReadTensorSources({file, file}); }), "given twice");
  CHECK_CONTAINS(ErrorOf([&] { ReadTensorSources({"x=" + file}); }), "a, b.c, empty and odd");
  CHECK_CONTAINS(ErrorOf([&] { RefuseToOverwrite(file, {"x=" + file + ":a"}); }), "also an input");

  const std::string other = folder / "other.safetensors";
  WriteSafetensors(other, {{}, {{"Unit", "ada"}}});
  CHECK(ErrorOf([&] { ReadTensorSources({file, other}); }).empty());
  CHECK_CONTAINS(ErrorOf([&] { ReadTensorSources({file, other}, {"unit"}); }), "\"ada\" in");

  const std::string raw = folder / "raw.bin";
  WriteTensors(raw, {{*sample.tensors.find("b.c")}});
  CHECK(SameBytes(ReadTensorSources({"x=" + raw + ":BF16:6x7"}).tensors.at("x"),
                  sample.tensors.at("b.c")));
  CHECK(Describe(ReadTensorSources({"x=" + raw + ":e2m1:2,84"}).tensors.at("x")) == "F4 [2, 84]");
  CHECK_CONTAINS(ErrorOf([&] { ReadTensorSources({"x=" + raw + ":f32:6x7"}); }), "has 84 bytes");
}

TEST_CASE("shapes as people type them") {
  for (const char* text :
       {"128x4", "128X4", "128,4", "128, 4", "(128, 4)", "[128,4]", " 128 x 4 "}) {
    CHECK(ParseShape(text) == Shape{128, 4});
  }
  for (const char* text : {"", "x4", "128x", "128x-4", "1.5x4", "99999999999999999999", "4k"}) {
    CHECK_CONTAINS(ErrorOf([&] { ParseShape(text); }), "whole numbers");
  }
}

TEST_CASE("nothing is written that could not be read again") {
  const ScratchFolder folder;
  const Tensor tensor = RandomBytes(DType::kI8, {1});
  for (const char* name : {"x.safetensors", "x.npz", "x.pt", "x.gguf"}) {
    const auto error = [&](const TensorMap& tensors) {
      return ErrorOf([&] { WriteTensors(folder / name, {tensors}); });
    };
    CHECK_CONTAINS(error({{std::string(1025, 'n'), tensor}}), "limit of 1024 bytes");
    CHECK_CONTAINS(error({{"a", RandomBytes(DType::kI8, Shape(17, 1))}}), "the limit is 16");
  }
  CHECK_CONTAINS(ErrorOf([&] {
                   WriteTensors(folder / "x", {{{"\xFE", tensor}, {"\xFF", tensor}}});
                 }),
                 "not UTF-8");
  CHECK(fs::is_empty(folder.path()));
}

TEST_CASE("a compressed member is checked, whether it is shorter or longer than a header can be") {
  for (const size_t size : {100, 100'000}) {
    const std::string npy =
        crafted::Npy("|u1", fmt::format("({},)", size)) + std::string(size, 'x');
    std::string archive = crafted::Zip({{"a.npy", npy, true}});
    CHECK(ErrorReading(archive).empty());
    archive[archive.rfind("PK\1\2") + 16] ^= 1;  // its checksum
    CHECK_CONTAINS(ErrorReading(archive), "compressed data is damaged");
  }
}

TEST_CASE("a failed write leaves the old file and nothing else") {
  const ScratchFolder folder;
  WriteTextFile(folder / "x.safetensors", "old");
  const FileSizeLimit limit(1000);
  CHECK_CONTAINS(
      ErrorOf([&] {
        WriteTensors(folder / "x.safetensors", {{{"a", RandomBytes(DType::kU8, {5000})}}});
      }),
      "cannot write");
  CHECK(Contents(folder / "x.safetensors") == "old");
  CHECK(std::distance(fs::directory_iterator(folder.path()), {}) == 1);
  CHECK_CONTAINS(ErrorOf([&] { WriteTextFile(folder / "no/x", "x"); }), "folder does not exist");
  if (fs::exists("/proc/self"))
    CHECK_CONTAINS(ErrorOf([] { files::OutputFolder("/proc"); }), "mount point");
}

TEST_CASE("the dtypes of safetensors and ml_dtypes") {
  const auto folder = testing::Vectors("checkpoints/dtypes");
  if (!folder) return;
  const TensorMap file = ReadTensors(*folder / "dtypes.safetensors").tensors;
  CHECK(file.at("f4").shape == Shape{16, 16});
  CHECK(SameBytes(file.at("f4"), file.at("e8m0")));
  CHECK(Values(file.at("scalar")) == std::vector{1.5});
  const auto values = [&](const std::string& name) {
    return Values(ReadTensorSources({"x=" + (*folder / name).string()}).tensors.at("x"));
  };
  const std::vector<double> expected = {0, 0.5, 1, 1.5, -2, 3, -4, 6};
  for (const char* name :
       {"bfloat16.npy", "float8_e5m2.npy", "float8_e4m3fn.npy:e4m3", "float4_e2m1fn.npy:e2m1"}) {
    CHECK(values(name) == expected);
  }
  CHECK(values("float8_e8m0fnu.npy:e8m0").back() == 32);
  CHECK_CONTAINS(ErrorOf([&] { values("float4_e2m1fn.npy"); }), "could be FP4");
}

}  // namespace
}  // namespace fpemu
