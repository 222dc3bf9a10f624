// Files past the limits are refused by name, in little memory and time.
#include <fstream>

#include "confined.h"
#include "crafted.h"
#include "fpemu/formats/files.h"
#include "fpemu/formats/limits.h"

namespace fpemu {
namespace {

using crafted::Gguf;
using crafted::GgufTensor;
using crafted::Npy;
using crafted::Packed;
using crafted::PickledView;
using crafted::Repeated;
using crafted::Sized;
using crafted::Torch;
using crafted::Zip;

#if defined(__SANITIZE_ADDRESS__)
constexpr bool kSanitized = true;
#elif defined(__has_feature)
constexpr bool kSanitized = __has_feature(address_sanitizer);
#else
constexpr bool kSanitized = false;
#endif

// The time only stops a run that would not end.
void CheckRefused(const std::string& contents, const char* message, const char* name = "file") {
  const Confined run;
  WriteTextFile(run.folder / name, contents);
  const auto [status, text] =
      run(kSanitized ? "" : "ulimit -v 2097152; ulimit -t 20", std::string("inspect ") + name);
  CHECK(status == 2);
  CHECK_CONTAINS(text, message);
  CHECK(text.size() < 400);
}

// `pattern` with each number below `count`, one after another.
std::string Numbered(const char* pattern, int64_t count) {
  std::string text;
  for (int64_t i = 0; i < count; ++i) text += fmt::format(fmt::runtime(pattern), i);
  return text;
}

std::string Tuple(const std::vector<int32_t>& numbers) {
  std::string pickle = "(";
  for (const int32_t number : numbers) pickle += Packed('J', number);
  return pickle + "t";
}

// The top of the stack in a pair with itself, `times` over.
std::string Doubled(int times) { return Repeated("q\1h\1\x86", times); }

TEST_CASE("small files that claim too much are refused") {
  const std::string entry = R"("dtype":"U8","data_offsets":[0,0],"shape":[0)";
  const std::string long_name(kMaxNameBytes + 1, 'n');
  CheckRefused(Packed(uint64_t{1} << 31) + "{}", "header is over the limit of 100000000 bytes");
  CheckRefused(Sized("{\"a\":" + std::string(100'000, '[')), "nested more than 64");
  CheckRefused(Sized("{\"a\":{" + entry + Repeated(",1", 16) + "]}}"), "the limit is 16");
  CheckRefused(Sized("{\"" + long_name + "\":{" + entry + "]}}"), "limit of 1024 bytes");

  CheckRefused(Npy("<f4", "(" + Repeated("1,", 17) + ")"), "the limit is 16");
  CheckRefused(Npy("<f4", std::string(1 << 16, ' ')), "limit of 65536 bytes");
  CheckRefused(Npy("<f4", "(4294967296, 4294967296)"), "no tensor can have");
  const std::string npy = Npy("|u1", "(1000,)") + std::string(1000, 'x');
  std::vector<crafted::Member> huge;
  for (char name = 'a'; name < 'f'; ++name) huge.push_back({{name}, npy, true, 0xFFFFFFF0});
  CheckRefused(Zip(huge), "unpacks to more than 16 GiB");
  CheckRefused(Zip({{"a.npy", npy, true, 0xFFFFFFF0}}), "its size is impossible");
  std::string shared = Zip({{"a.npy", npy}, {"b.npy", "", false, {}, 0}});
  shared.replace(shared.rfind("PK\1\2") + 20, 4, Packed(static_cast<uint32_t>(npy.size())));
  CheckRefused(shared, "members overlap");

  CheckRefused(Torch(")" + std::string(100'000, '\x85') + "."), "nested more than 64");
  CheckRefused(Torch("]q\1h\1a."), "nested more than 64");  // a list that holds itself
  CheckRefused(Torch("N" + Doubled(60) + "."), "repeats its containers");
  CheckRefused(Torch("Nr\xFF\xFF\xFF\x7F."), "damaged");
  CheckRefused(Torch(PickledView(Tuple(std::vector(17, 1)), ")") + "."), "the limit is 16");
  CheckRefused(Torch("}X" + Packed(1025) + long_name + PickledView(")", ")") + "s."), "1024 bytes");
  CheckRefused(Torch(PickledView(Tuple({1 << 20, 1 << 20}), Tuple({0, 0})) + "."), "16 GiB");
  CheckRefused(Torch(PickledView(Tuple({1 << 30}), Tuple({0})) + Doubled(3) + "."), "16 GiB");

  CheckRefused(Gguf(uint64_t{1} << 40, 0), "at most 500000 tensors");
  CheckRefused(Gguf(0, uint64_t{1} << 40), "limit of 500000 entries");
  CheckRefused(Gguf(0, 1) + Packed(uint64_t{1} << 40), "header is over the limit");
  CheckRefused(Gguf(0, 1) + Sized("k") + Packed(9, 12, uint64_t{99'000'000}), "over the limit");
  CheckRefused(Gguf(0, 1) + Sized("k") + Packed(9) + Repeated(Packed(9, uint64_t{1}), 10'000),
               "nested more than 64");
  CheckRefused(Gguf(1, 0) + Sized("a") + Packed(-1), "the limit is 16");
  CheckRefused(Gguf(1, 0) + GgufTensor(long_name, {1}, 0, 0), "1024 bytes");
  CheckRefused(Gguf(2, 0) + GgufTensor("a", {256}, 0, 0) + GgufTensor("b", {256}, 0, 0) +
                   std::string(1100, 'x'),
               "tensors overlap");

  CheckRefused("{\"weight_map\":{" + Numbered(R"("{0}":"{0}",)", kMaxShards) + R"("a":"a"}})",
               "limit of 10000 shards", "index.json");
  CheckRefused("{\"a\":" + std::string(100'000, '['), "nested more than 64", "index.json");
}

TEST_CASE("an input that is truncated during a run is named, with the status 2") {
  const Confined run;
  for (const char* size : {"100", "-4"}) {
    REQUIRE(run("", "generate --shape 4x4x4096 -o case.safetensors").status == 0);
    REQUIRE(run("", "emulate case.safetensors -o out.safetensors").status == 0);
    // The program cannot finish before the pipe for its report has a reader. That reader comes once
    // the input is mapped and cut. The time limits only end a wait that would not end.
    const std::string cut = fmt::format(R"(rm -f pipe; mkfifo pipe
        (timeout 60 sh -c "until grep -q case.safetensors /proc/$$/maps; do sleep 0.01; done"
         truncate -s {} case.safetensors
         exec 3<>pipe
         timeout 60 tail --pid=$$ -s 0.01 -f /dev/null) >/dev/null 2>&1 &)",
                                        size);
    const auto [status, text] = run(cut, "verify case.safetensors out.safetensors --json pipe");
    CHECK(status == 2);
    CHECK_CONTAINS(text, "case.safetensors was truncated");
  }
}

TEST_CASE("files just past a limit are refused in 2 GiB of address space") {
  if (kSanitized) return testing::Skip("AddressSanitizer cannot run under ulimit -v");
  const char* entry = R"("{}":{{"dtype":"U8","shape":[0],"data_offsets":[0,0]}},)";
  CheckRefused(Sized("{" + Numbered(entry, kMaxTensors + 1) + R"("a":1})"),
               "at most 500000 tensors");
  CheckRefused(Sized("{\"a\":[" + Repeated("{},", kMaxHeaderValues / 2) + "0]}"), "8000000 values");
  CheckRefused(Torch(Repeated("]\x94", kMaxHeaderValues + 1) + "."), "8000000 values");
  CheckRefused(Torch(std::string(4 * kMaxHeaderValues + 1, '(') + "."), "8000000 values");
  const std::string padding = "X" + Packed(100'000) + std::string(100'000, ' ');
  CheckRefused(Torch(padding + PickledView(")", ")") + Doubled(19) + "."), "500000 tensors");

  // 3 GB by their word, which is as much as 3 MB can unpack to.
  std::string filler(kMaxHeaderBytes + 1, 'N');
  for (size_t i = 0; i < filler.size(); i += 32) filler[i] = static_cast<char>(i * i % 251);
  const std::string npy = Npy("<f4", "(" + Repeated("1,", 17) + ")");
  CheckRefused(Zip({{"x/data.pkl", filler, true, 3'000'000'000}}), "pickle is over the limit");
  CheckRefused(Zip({{"a.npy", npy + filler, true, 3'000'000'000}}), "the limit is 16");
}

}  // namespace
}  // namespace fpemu
