// No command that writes loses anything: on a full disk, when killed, or when told to replace its
// input.
#include <algorithm>
#include <csignal>
#include <fstream>
#include <map>

#include "confined.h"
#include "fpemu/formats/files.h"

namespace fpemu {
namespace {

namespace fs = std::filesystem;

// Each is followed by the name of the file that it writes, which has more than 512 bytes.
constexpr const char* kWritersOfCases[] = {
    "emulate case -o",
    "verify case out --json",
    "verify case out --html",
    "audit case --rtol 0.01 -o",
    "audit case --rtol 0.01 --json",
    "relayout case --to transposed -o",
};
constexpr const char* kWritersOfModels[] = {
    "quantize model --recipe nv_ct --include c -o",
    "dequantize model -o",
    "convert model --to modelopt -o",
    "convert model --to gguf -o",
    "inspect model --json",
    "drift model --json",
    "drift model --html",
};
constexpr const char* kWritersOfNewFiles[] = {"generate --shape 16x16x64 -o",
                                              "layout blocked_128x4 --shape 128x4 --svg"};

class Workshop : public Confined {
 public:
  Workshop() {
    Do("generate --shape 32x32x64 --profile leaderboard -o case");
    Do("emulate case -o out");
    fs::create_directory(folder / "floats");
    const Tensor weight = CopyTensor(DType::kF32, {32, 64}, std::vector<float>(2048, 1.5F));
    for (const std::string name : {"a", "b", "c"}) {
      WriteTensors(folder / "floats" / (name + ".safetensors"), {{{name + ".weight", weight}}});
    }
    WriteTextFile(folder / "floats/tokenizer.json", "{}");
    Do("quantize floats -o model --recipe nv_ct --exclude c");
  }

  void Do(const std::string& arguments) const {
    const Result result = (*this)("", arguments);
    REQUIRE_MESSAGE(result.status == 0, arguments, ": ", result.text);
  }

  // The command must end so, and leave every file and folder as it was.
  void CheckHarmless(const std::string& limits, const std::string& arguments, int status,
                     const char* message) const {
    INFO(limits, "; ", arguments);
    const auto before = Everything();
    const Result result = (*this)(limits, arguments);
    CHECK(result.status == status);
    CHECK_CONTAINS(result.text, message);
    CHECK((Everything() == before));
  }

  // Past `ulimit -f`, a write fails as on a full disk or, by default, the process is killed there.
  // Clang's OpenMP needs a file of two blocks to start.
  void CheckInterrupted(const std::string& arguments, int blocks = 2) const {
    const std::string limit = fmt::format("ulimit -f {}", blocks);
    CheckHarmless("trap '' XFSZ; " + limit, arguments, 2, "cannot write");
#ifdef __linux__
    CheckHarmless(limit, arguments, -SIGXFSZ, "");
#endif
  }

 private:
  std::map<fs::path, std::string> Everything() const {
    std::map<fs::path, std::string> contents;
    for (const auto& entry : fs::recursive_directory_iterator(folder.path())) {
      std::string& bytes = contents[entry.path()];
      std::ifstream file(entry.path(), std::ios::binary);
      if (entry.is_regular_file()) bytes.assign(std::istreambuf_iterator<char>(file), {});
    }
    return contents;
  }
};

TEST_CASE("a full disk or a kill leaves the old output and nothing else") {
  const Workshop run;
  WriteTextFile(run.folder / "old.gguf", "old");
  WriteTextFile(run.folder / "old.safetensors", "old");
  const auto check = [&](const std::string& command) {
    run.CheckInterrupted(
        command + (command.find("gguf") != std::string::npos ? " old.gguf" : " old.safetensors"));
  };
  std::ranges::for_each(kWritersOfCases, check);
  std::ranges::for_each(kWritersOfModels, check);
  std::ranges::for_each(kWritersOfNewFiles, check);

  // In the configuration, in the last shard, and in a file that is only copied.
  fs::create_directory(run.folder / "empty");
  for (const std::string output : {"new/", "empty"}) {
    run.CheckInterrupted("convert model --to modelopt -o " + output);
    run.CheckInterrupted("convert model --to modelopt -o " + output, 8);
  }
  WriteTextFile(run.folder / "model/tokenizer.json", std::string(100'000, ' '));
  run.CheckInterrupted("dequantize model -o new/", 64);
}

TEST_CASE("a read-only output is refused, even for root") {
  const Workshop run;
  for (const char* name : {"kept.gguf", "kept.safetensors"}) {
    WriteTextFile(run.folder / name, "kept");
    fs::permissions(run.folder / name, fs::perms::owner_read | fs::perms::group_read);
  }
  fs::create_symlink("kept.safetensors", run.folder / "link");
  const auto check = [&](const std::string& command) {
    const bool gguf = command.find("gguf") != std::string::npos;
    run.CheckHarmless("", command + (gguf ? " kept.gguf" : " kept.safetensors"), 2, "read-only");
  };
  std::ranges::for_each(kWritersOfCases, check);
  std::ranges::for_each(kWritersOfModels, check);
  std::ranges::for_each(kWritersOfNewFiles, check);
  run.CheckHarmless("", "emulate case -o link", 2, "read-only");
}

TEST_CASE("a full standard output is an error") {
  if (!fs::exists("/dev/full")) return testing::Skip("there is no /dev/full");
  const Workshop run;
  for (const std::string command : {"inspect model", "verify case out", "verify case out --html -",
                                    "drift model --html -", "list recipes"}) {
    run.CheckHarmless("", command + " >/dev/full", 2, "cannot write");
  }
  run.CheckHarmless("", "emulate case -o /dev/full", 2, "No space left");
}

TEST_CASE("no input is replaced, under any of its names") {
  const Workshop run;
  const std::string shard = "model/model-00002-of-00003.safetensors";
  fs::create_symlink("case", run.folder / "soft");
  fs::create_hard_link(run.folder / "case", run.folder / "hard");
  fs::create_symlink("model", run.folder / "alias");
  const auto check = [&](const std::string& command, const std::string& output) {
    run.CheckHarmless("", command + " " + output, 2, "also an input");
  };
  for (const char* command : kWritersOfCases) {
    for (const char* output : {"case", "soft", "hard", "model/../case"}) check(command, output);
  }
  for (const char* command : kWritersOfModels) {
    for (const char* output :
         {"alias/", "alias/config.json", "model/model.safetensors.index.json"}) {
      check(command, output);
    }
    if (std::string_view(command).find("gguf") == std::string_view::npos) check(command, shard);
  }
  check("quantize w=model:c.weight --recipe nv_ct -o", shard);
  check("inspect model/model.safetensors.index.json --json", "model/config.json");
  check("emulate a=case b=case sfa=case sfb=soft -o", "hard");
  run.CheckHarmless("", "dequantize model -o alias/model.safetensors", 2, "in place of the model");
  run.CheckHarmless("", "audit case --rtol 0.01 -o x --json ./x", 2, "its own file");
  run.CheckHarmless("", "verify case out --html x --json ./x", 2, "its own file");

  const std::string before = run("", "inspect model --json -").text;
  run.Do("convert model --to gguf -o model/model.gguf");
  run.Do("convert model --to modelopt -o model/inside");
  CHECK(run("", "inspect model --json -").text == before);
  CHECK(before.starts_with("{"));
}

TEST_CASE("a model may have more shards than a process may have open files") {
  const Workshop run;
  fs::create_directory(run.folder / "many");
  for (int i = 0; i < 100; ++i) {
    WriteTensors(run.folder / fmt::format("many/{}.safetensors", i),
                 {{{fmt::format("{}.weight", i), NewTensor(DType::kF32, {1, 32}).tensor}}});
  }
  WriteTensors(run.folder / "many/z.safetensors", {{{"z", NewTensor(DType::kF32, {9999}).tensor}}});
  const std::string command = "quantize many -o result --recipe mx_ct";
  run.CheckHarmless("trap '' XFSZ; ulimit -f 64; ulimit -n 32", command, 2, "cannot write");
  CHECK(run("ulimit -n 32", command).status == 0);
  CHECK_CONTAINS(run("", "inspect result").text, "101 shards");
}

}  // namespace
}  // namespace fpemu
