// Shards, their index and config.json, as downloads and editors leave them.
#include "crafted.h"
#include "fpemu/formats/checkpoint/conversion.h"
#include "fpemu/formats/files.h"
#include "helpers.h"

namespace fpemu {
namespace {

namespace fs = std::filesystem;
using testing::ErrorOf;

constexpr const char* kIndex = "model.safetensors.index.json";
constexpr const char* kShard = "model-00002-of-00002.safetensors";
constexpr const char* kConfigs[] = {"config.json", "hf_quant_config.json", kIndex};

// ModelOpt's NVFP4 in two shards.
class Folder {
 public:
  Folder() {
    fs::create_directory(scratch / "floats");
    for (const std::string name : {"a", "b"}) {
      WriteTensors(scratch / "floats" / (name + ".safetensors"),
                   {{{name + ".o_proj.weight", Gaussian(DType::kF32, {2, 32})}}});
    }
    WriteTextFile(scratch / "floats/config.json", R"({"model_type": "toy", "name": "é"})");
    WriteTextFile(scratch / "floats/empty.py", "");
    QuantizeCheckpoint(OpenCheckpoint(scratch / "floats"), path,
                       {.recipe = &FindRecipe("nv_modelopt")});
  }

  // Every file of the model after a conversion.
  std::map<std::string, std::string> Converted() const {
    ConvertCheckpoint(OpenCheckpoint(path), scratch / "out",
                      {&FindConvention("compressed-tensors")});
    std::map<std::string, std::string> files;
    for (const auto& entry : fs::directory_iterator(scratch / "out")) {
      files[entry.path().filename()] = Contents(entry.path());
    }
    fs::remove_all(scratch / "out");
    return files;
  }

  std::string Refusal() const {
    return ErrorOf([&] { OpenCheckpoint(path); });
  }

  std::string RefusalWith(const char* name, const std::string& contents) const {
    const std::string saved = Contents(path / name);
    WriteTextFile(path / name, contents);
    std::string error = Refusal();
    WriteTextFile(path / name, saved);
    return error;
  }

  testing::ScratchFolder scratch;
  fs::path path = scratch / "model";
};

std::string Replaced(std::string text, const std::string& from, const std::string& to) {
  for (size_t i = text.find(from); i != std::string::npos; i = text.find(from, i + to.size())) {
    text.replace(i, from.size(), to);
  }
  return text;
}

TEST_CASE("JSON with a byte order mark, CRLF, tabs or escapes gives the same model") {
  const Folder folder;
  const auto expected = folder.Converted();
  CHECK(expected.contains("empty.py"));
  for (const char* name : kConfigs) {
    std::string text = Replaced(Contents(folder.path / name), "\n", " \r\n");
    text = Replaced(Replaced(text, "  ", "\t"), "é", "\\u00e9");
    WriteTextFile(folder.path / name, "\xEF\xBB\xBF\r\n" + text + "\r\n");
  }
  CHECK((folder.Converted() == expected));
}

TEST_CASE("a model's file that is empty, cut, a pointer or not UTF-8 is named as such") {
  const Folder folder;
  for (const char* name : {kConfigs[0], kConfigs[1], kIndex, kShard}) {
    const std::string whole = Contents(folder.path / name);
    const std::string subject = name;
    CHECK_CONTAINS(folder.RefusalWith(name, ""), subject + " is empty");
    CHECK_CONTAINS(folder.RefusalWith(name, "version https://git-lfs.github.com/spec/v1\r\n"),
                   subject + " is a Git LFS pointer");
    for (size_t size = 1; size + 1 < whole.size(); size += 2) {
      const std::string error = folder.RefusalWith(name, whole.substr(0, size));
      CHECK_CONTAINS(error, subject);
      CHECK_CONTAINS(error, "truncated");
    }
  }
  CHECK_CONTAINS(folder.RefusalWith(kIndex, "\xEF\xBB\xBF\r\n"), "empty");
  CHECK_CONTAINS(folder.RefusalWith(kIndex, std::string("\xFF\xFE{\0}\0", 6)), "not UTF-16");
  CHECK_CONTAINS(folder.RefusalWith("config.json", "{\"name\": \"\xE9\"}"), "code page");
  CHECK_CONTAINS(folder.RefusalWith("config.json", "{\"a\": 1,\n}"), "line 2");
}

TEST_CASE("an index may not leave its folder, but its shards may be links") {
  const Folder folder;
  const auto expected = folder.Converted();
  const std::string index = Contents(folder.path / kIndex);
  const auto with_shard = [&](const std::string& name) {
    return folder.RefusalWith(kIndex, Replaced(index, kShard, name));
  };
  // As in Hugging Face's cache.
  fs::rename(folder.path, folder.scratch / "blobs");
  fs::create_directory(folder.path);
  for (const auto& entry : fs::directory_iterator(folder.scratch / "blobs")) {
    const fs::path name = entry.path().filename();
    fs::create_symlink("../blobs" / name, folder.path / name);
  }
  CHECK((folder.Converted() == expected));
  const std::string outside = std::string("../blobs/") + kShard;
  for (const std::string& name : {outside, "x/../" + outside, (folder.path / outside).string(),
                                  kShard + std::string("\\u0000"), std::string()}) {
    CHECK_CONTAINS(with_shard(name), "not a file inside its folder");
  }
  CHECK(with_shard(std::string("./") + kShard).empty());
  CHECK_CONTAINS(with_shard("model-00001-of-00002.safetensors"), "no shard has it");
  fs::remove(folder.scratch / "blobs/config.json");
  CHECK_CONTAINS(folder.Refusal(), "config.json: No such file");
}

TEST_CASE("a missing shard is noticed, with an index or without") {
  const Folder folder;
  fs::rename(folder.path / kShard, folder.scratch / kShard);
  CHECK_CONTAINS(folder.Refusal(), kShard + std::string(": No such file"));
  fs::remove(folder.path / kIndex);
  CHECK_CONTAINS(folder.Refusal(), "one of 2 shards");
  fs::rename(folder.scratch / kShard, folder.path / kShard);
  CHECK(OpenCheckpoint(folder.path).weights.size() == 2);
}

TEST_CASE("one part of a split GGUF file stands for all") {
  const testing::ScratchFolder folder;
  for (const std::string part : {"1", "2"}) {
    WriteTextFile(folder / ("x-0000" + part + "-of-00002.gguf"),
                  crafted::Gguf(1, 1) + crafted::Sized("split.count") + crafted::Packed(4, 2) +
                      crafted::GgufTensor(part, {1}, 0, 0) + std::string(36, '\0'));
  }
  const fs::path second = folder / "x-00002-of-00002.gguf";
  CHECK(ReadTensors(second).tensors.size() == 2);
  CHECK_CONTAINS(ErrorOf([&] { RefuseToOverwrite(folder / "x-00001-of-00002.gguf", {second}); }),
                 "also an input");
}

TEST_CASE("only Python's own NaN and Infinity are written without quotes") {
  const Folder folder;
  WriteTextFile(folder.path / "config.json",
                R"({"\u0000NaN": "a \"\u0000NaN", "x":[NaN,-Infinity,Infinity], "y": " NaN"})");
  CHECK_CONTAINS(Replaced(Replaced(folder.Converted().at("config.json"), "\n", ""), "  ", ""),
                 R"("x": [NaN,-Infinity,Infinity],"y": " NaN"})");
  CHECK_CONTAINS(folder.Converted().at("config.json"), R"("\u0000NaN": "a \"\u0000NaN")");
}

}  // namespace
}  // namespace fpemu
