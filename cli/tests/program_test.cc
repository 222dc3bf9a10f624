// The program, as a shell runs it.
#include <sys/wait.h>

#include <cstdlib>
#include <fstream>
#include <nlohmann/json.hpp>
#include <sstream>

#include "fpemu/emu/generate.h"
#include "fpemu/formats/files.h"
#include "fpemu/formats/simd_targets.h"
#include "testing.h"

namespace fpemu {
namespace {

struct Result {
  int status;
  std::string out;
  std::string err;
};

class Shell {
 public:
  Result operator()(const std::string& arguments) const {
    const std::string command =
        "cd '" + folder.path().string() + "' && '" FPEMU_PROGRAM "' " + arguments + " >.out 2>.err";
    const int status = std::system(command.c_str());
    return {WIFEXITED(status) ? WEXITSTATUS(status) : -1, Read(".out"), Read(".err")};
  }

  std::string Read(const std::string& name) const {
    std::stringstream text;
    text << std::ifstream(folder / name).rdbuf();
    return text.str();
  }

  // The message of a command that must be refused.
  std::string Refusal(const std::string& arguments) const {
    const Result result = (*this)(arguments);
    CHECK_MESSAGE(result.status == 2, arguments);
    CHECK(result.out.empty());
    return result.err;
  }

  testing::ScratchFolder folder;
};

TEST_CASE("the version names the SIMD targets and back ends, and FPEMU_SIMD limits the targets") {
  const Shell run;
  const std::vector<std::string> targets = SimdTargets();
  const std::string version = run("--version").out;
  CHECK(version.starts_with("fpemu 0."));
  CHECK_CONTAINS(version, "SIMD targets: " + targets.front());
  CHECK_CONTAINS(version, targets.back() + " (using " + SimdTargetInUse() + ")\nback ends: cpu");
  for (const char* api : {"cuda", "vulkan"}) {
    const bool built =
        run("list devices").out.find(std::string("built without ") + api) == std::string::npos;
    CHECK((version.find(api) != std::string::npos) == built);
  }
  setenv("FPEMU_SIMD", targets.back().c_str(), 1);
  CHECK_CONTAINS(run("--version").out, "(using " + targets.back() + ")");
  setenv("FPEMU_SIMD", "mmx", 1);
  CHECK_CONTAINS(run.Refusal("--version"), "SIMD target");
  unsetenv("FPEMU_SIMD");
}

TEST_CASE("generate emulate and verify work together") {
  const Shell run;
  REQUIRE(run("generate --shape 40x50x1024 --profile outliers --sfb-layout blocked_128x4 -o "
              "in.safetensors")
              .status == 0);
  REQUIRE(run("emulate in.safetensors --unit B200 --K_Slice 256 -o out.safetensors").status == 0);
  const Result verified =
      run("verify in.safetensors out.safetensors --require bit-exact --json report.json");
  CHECK(verified.status == 0);
  CHECK(verified.out.starts_with("bit-exact: all 2,000 outputs"));
  const nlohmann::json report = nlohmann::json::parse(run.Read("report.json"));
  CHECK(report["schema"] == 1);
  CHECK(report["device"] == "cpu");
  CHECK(report["bit_equal"] == 2000);
  CHECK(report["out_of_bound"] == 0);
  CHECK(report["arithmetic"] ==
        nlohmann::json{{"unit", "blackwell"}, {"k_slice", 256}, {"evidence", "published-model"}});
  CHECK(report["also_match"][0]["unit"] == "sm120");
  CHECK(report["drift"]["max_error"] > 0);

  CHECK(run("verify in.safetensors out.safetensors --unit hopper").status == 0);
  CHECK(run("verify in.safetensors out.safetensors --unit hopper --require bit-exact").status == 1);
}

TEST_CASE("a wrong description is named with the flag that mends it") {
  const Shell run;
  REQUIRE(run("generate --shape 16x128x256 --sfb-layout blocked_128x4 -o in.safetensors").status ==
          0);
  REQUIRE(run("emulate in.safetensors -o out.safetensors").status == 0);
  const Result result = run("verify in.safetensors out.safetensors --sfb-layout trtllm_scale_32");
  CHECK(result.status == 1);
  CHECK_CONTAINS(result.out,
                 "B's scales are trtllm_scale_32, but the kernel reads them as blocked_128x4. That "
                 "reproduces all 2,048 outputs.");
  CHECK_CONTAINS(result.out, "add --sfb-layout blocked_128x4");
}

TEST_CASE("input that cannot be used gets status 2 and a way out") {
  const Shell run;
  REQUIRE(run("generate --shape 8x16x64 -o in.safetensors").status == 0);
  REQUIRE(run("emulate in.safetensors -o out.safetensors").status == 0);
  const std::string before = run.Read("in.safetensors");
  CHECK_CONTAINS(run.Refusal("verify in.safetensors"), "\"out\" is missing");
  CHECK_CONTAINS(run.Refusal("verify in.safetensors c=out.safetensors"), "out=FILE:c");
  CHECK_CONTAINS(run.Refusal("verify in.safetensors in.safetensors"), "twice");
  CHECK_CONTAINS(run.Refusal("verify nowhere.safetensors"), "nowhere.safetensors");
  CHECK_CONTAINS(run.Refusal("verify in.safetensors out.safetensors --unit hoper"),
                 "Did you mean hopper?");
  CHECK_CONTAINS(run.Refusal("verify in.safetensors out.safetensors --unit mi355x"), "CDNA4");
  CHECK_CONTAINS(run.Refusal("verify in.safetensors out.safetensors --k-slice 1e3"),
                 "whole number");
  CHECK_CONTAINS(run.Refusal("emulate in.safetensors -o ./in.safetensors"), "in.safetensors");
  CHECK_CONTAINS(run.Refusal("generate --shape 8x16x40 -o x.safetensors"), "multiple of 16");
  CHECK_CONTAINS(run.Refusal("audit in.safetensors"), "--rtol");
  CHECK_CONTAINS(run.Refusal("audit in.safetensors --rtol 0,01"), "0,01");
  CHECK_CONTAINS(run.Refusal("verfy"), "Did you mean verify?");
  CHECK_CONTAINS(run.Refusal("verify in.safetensors --sfa-layot linear"),
                 "Did you mean sfa-layout?");
  CHECK_CONTAINS(run.Refusal("verify in.safetensors --rtol=0.1"), "no tolerance");
  CHECK_CONTAINS(run.Refusal("verify in.safetensors --alpha 2"), "alpha=NUMBER");
  CHECK_CONTAINS(run.Refusal("verify in.safetensors unit=b200"), "write --unit b200");
  CHECK_CONTAINS(run("help verify").out, "--require");
  WriteTextFile(run.folder / "cut.safetensors", before.substr(0, before.size() - 10));
  CHECK_CONTAINS(run.Refusal("verify cut.safetensors out.safetensors"), "cut.safetensors");
  CHECK(run.Read("in.safetensors") == before);
}

TEST_CASE("alpha may be a plain number") {
  const Shell run;
  REQUIRE(run("generate --shape 8x16x64 -o in.safetensors").status == 0);
  REQUIRE(run("emulate in.safetensors alpha=3e-2 -o out.safetensors").status == 0);
  CHECK_CONTAINS(run("verify in.safetensors out.safetensors").out, "0.03 times");
  TensorFile file = ReadTensors(run.folder / "in.safetensors");
  file.metadata["alpha"] = "0.03";
  WriteTensors(run.folder / "in.pt", file);
  CHECK(run("verify in.pt out.safetensors --require bit-exact").status == 0);
  CHECK(run("verify in.pt out.safetensors alpha=1").status == 1);
  CHECK_CONTAINS(run.Refusal("verify in.pt out.safetensors alpha=0,03"), "such as 0.5");
  file.metadata.erase("alpha");
  file.metadata["Alpha"] = " +0.03\r\n";
  WriteTensors(run.folder / "in.pt", file);
  CHECK(run("verify in.pt out.safetensors --require bit-exact").status == 0);
  file.metadata["Alpha"] = "tensor(0.03)";
  WriteTensors(run.folder / "in.pt", file);
  CHECK_CONTAINS(run.Refusal("verify in.pt out.safetensors"), "tensor(0.03)");
  CHECK(run("verify in.pt out.safetensors alpha=0.03").status == 0);
}

TEST_CASE("the 13-bit sums of FP8 pass on an unknown path, unless the unit keeps more bits") {
  const Shell run;
  REQUIRE(run("generate --shape 16x16x4096 --a-format e4m3 -o in.safetensors").status == 0);
  REQUIRE(run("emulate in.safetensors --unit hopper --k-slice 1056 --k-ways 3 -o out.safetensors")
              .status == 0);
  CHECK(run("verify in.safetensors out.safetensors").status == 0);
  CHECK(run("verify in.safetensors out.safetensors alpha=1.02").status == 1);
  CHECK(run("verify in.safetensors out.safetensors --unit b200").status == 1);
}

TEST_CASE("an audit of the GEMV leaderboard finds the unused nibble") {
  const Shell run;
  REQUIRE(run("generate --shape 256x1x2048 --batch 2 --profile leaderboard --out-dtype f16 -o "
              "in.safetensors")
              .status == 0);
  const std::string tolerance = " --rtol 1e-3 --atol 1e-3 --json -";
  const auto nibble_faults = [](const Result& result) {
    nlohmann::json faults = nlohmann::json::array();
    const nlohmann::json report = nlohmann::json::parse(result.out);
    for (const nlohmann::json& fault : report["unnoticed"]) {
      if (fault["text"].get<std::string>().find("ignores the high nibble") != std::string::npos)
        faults.push_back(fault);
    }
    return faults;
  };
  const nlohmann::json found =
      nibble_faults(run("audit in.safetensors -o better.safetensors" + tolerance));
  REQUIRE(found.size() == 1);
  CHECK(found[0]["changed"] == 0);
  CHECK(found[0]["exposed_by"][0] == "gaussian");
  CHECK(nibble_faults(run("audit better.safetensors" + tolerance)).empty());
  // A cosine cannot see a constant factor.
  CHECK_CONTAINS(run("audit better.safetensors --cosine 0.999").out, "power-of-two");
}

TEST_CASE("what run writes is a case that verifies") {
  const Shell run;
  REQUIRE(run("generate --shape 20x40x256 --profile outliers --sfb-layout blocked_128x4 -o "
              "in.safetensors")
              .status == 0);
  if (run("emulate in.safetensors --device vulkan -o out.safetensors").status == 2)
    return testing::Skip("no Vulkan device");
  REQUIRE(run("run in.safetensors --device vulkan -o ran.safetensors").status == 0);
  CHECK(run("verify ran.safetensors --require bit-exact").status == 0);
  CHECK_CONTAINS(run("verify ran.safetensors --device vulkan --json -").out,
                 "\"device\": \"vulkan\"");
}

TEST_CASE("run takes a grouped case, and declares one arithmetic for all its groups") {
  const Shell run;
  // Alone, these would go to different kernels. The stale outputs are to be replaced.
  TensorMap tensors;
  int group = 0;
  for (const int64_t m : {1, 0, 20, 130}) {
    Case one = Generate({1, std::max<int64_t>(m, 1), 72, 1024, "adversarial"});
    for (const char* name : {"a", "sfa"}) one.tensors[name].shape[0] = m;
    one.tensors["out"] = NewTensor(DType::kF32, {m, 72}).tensor;
    for (const auto& [name, tensor] : one.tensors)
      tensors[name + "." + std::to_string(group)] = tensor;
    ++group;
  }
  WriteTensors(run.folder / "in.safetensors", {tensors});
  std::vector<std::string> devices;
  for (const std::string device : {"vulkan", "cuda", "cuda --portable"}) {
    CAPTURE(device);
    const std::string api = device.substr(0, device.find(' '));
    if (run("emulate in.safetensors -o out.safetensors --device " + api).status == 2) continue;
    devices.push_back(device);
    CHECK_CONTAINS(run("run in.safetensors -o ran.safetensors --device " + device).out,
                   "\"3.out\" is F32 [130, 72]");
    CHECK(run("verify ran.safetensors --require bit-exact").status == 0);
  }
  if (devices.empty()) return testing::Skip("no GPU and no Vulkan device");
  if (devices.size() < 3) return;
  const Result checked = run("run in.safetensors --device cuda --check-with vulkan");
  CHECK(checked.status == 0);
  CHECK_CONTAINS(checked.out, "group 2: bit-exact: vulkan reproduces all 1440 outputs");
}

TEST_CASE("list shows each table") {
  const Shell run;
  CHECK_CONTAINS(run("list formats").out, "mxfp4_block16");
  CHECK_CONTAINS(run("list recipes").out, "mx_aiter_even");
  CHECK_CONTAINS(run("list layouts").out, "blocked_128x4");
  CHECK_CONTAINS(run("list units").out, "public hardware data");
  CHECK_CONTAINS(run("list devices").out, "cpu");
}

}  // namespace
}  // namespace fpemu
