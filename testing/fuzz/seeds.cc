// fuzz_seeds FOLDER writes FOLDER/NAME/, the first inputs of NAME_fuzz, and FOLDER/NAME.dict.
#include <fmt/format.h>

#include <fstream>

#include "crafted.h"
#include "files/zip.h"
#include "fpemu/emu/generate.h"
#include "fpemu/emu/like.h"
#include "fpemu/emu/unit.h"
#include "fpemu/formats/checkpoint/conversion.h"
#include "fpemu/formats/files.h"
#include "fpemu/formats/names.h"
#include "harness.h"

namespace fpemu::fuzz {
namespace {

namespace fs = std::filesystem;
using namespace crafted;  // NOLINT(google-build-using-namespace)

class Seeds {
 public:
  explicit Seeds(fs::path folder) : folder_(std::move(folder)) {}

  void Add(const std::string& fuzzer, std::string_view contents) {
    fs::create_directories(folder_ / fuzzer);
    WriteTextFile(folder_ / fuzzer / fmt::format("seed-{}", count_++), contents);
  }

  // The tensors in each kind of file that can hold them, and in the fuzzers' own short forms.
  void Add(const TensorFile& tensors) {
    const auto written = [&](const char* name) {
      WriteTensors(Scratch() / name, tensors);
      return files::MapFile(Scratch() / name);
    };
    const std::string file(written("x.safetensors").text());
    const auto length = files::Cursor(file).Read<uint64_t>();
    Add("safetensors", file);
    Add("safetensors", file.substr(8, length) + '\0' + file.substr(8 + length));
    Add("npy", written("x.npz").text());
    Add("pt", written("x.pt").text());
    Add("pt", files::ZipArchive(written("x.pt")).Read("archive/data.pkl").value().text());
    Accepts([&] { Add("gguf", written("x.gguf").text()); });
  }

  void AddWords(const std::string& fuzzer, const std::vector<std::string>& words) {
    std::string& text = dictionaries_[fuzzer];
    for (const std::string& word : words) {
      text += '"';
      for (const uint8_t byte : word.substr(0, 64)) text += fmt::format("\\x{:02x}", byte);
      text += "\"\n";
    }
    WriteTextFile(folder_ / (fuzzer + ".dict"), text);
  }

 private:
  fs::path folder_;
  int count_ = 0;
  std::map<std::string, std::string> dictionaries_;
};

Tensor Floats(const Shape& shape) {
  std::vector<float> values(ItemCount(shape));
  for (size_t i = 0; i < values.size(); ++i) values[i] = static_cast<float>(i * 37 % 101) / 7 - 7;
  return CopyTensor(DType::kF32, shape, values);
}

void AddCheckpoints(Seeds& seeds) {
  const TensorFile floats = {
      {{"q_proj.weight", Floats({2, 64})}, {"exp.weight", Floats({2, 1, 64})}},
      {{"unit", "hopper"}}};
  seeds.Add(floats);
  WriteTensors(Scratch() / "floats", floats);
  const auto add = [&](const ConversionOptions& options) {
    const bool gguf = options.convention != nullptr && options.convention->name == "gguf";
    const fs::path output = Scratch() / (gguf ? "quantized.gguf" : "quantized.safetensors");
    Accepts([&] {
      QuantizeCheckpoint(OpenCheckpoint(Scratch() / "floats"), output, options);
      gguf ? seeds.Add("gguf", files::MapFile(output).text()) : seeds.Add(ReadTensors(output));
    });
    if (options.convention == nullptr || gguf) return;
    const fs::path folder = Scratch() / "model";
    Accepts([&] {
      QuantizeCheckpoint(OpenCheckpoint(Scratch() / "floats"), folder, options);
      seeds.Add("config", files::MapFile(folder / "config.json").text());
    });
    fs::remove_all(folder);
  };
  for (const Recipe& recipe : Recipes()) add({.recipe = &recipe});
  add({.recipe = &FindRecipe("nv_ct"), .scale_layout = &FindLayout("blocked_128x4")});
  add({.recipe = &FindRecipe("mx_ct"), .data_layout = &FindLayout("transposed")});
  for (const Convention& convention : Conventions()) {
    for (const std::string_view recipe : {convention.nvfp4_recipe, convention.mxfp4_recipe}) {
      if (!recipe.empty()) add({&convention, &FindRecipe(recipe)});
    }
  }
}

// What other programs write and fpemu does not.
void AddForeignFiles(Seeds& seeds) {
  const std::string data(256, 1);
  for (const char* type : {"<f4", ">f2", "|V1", "<V2", ">c8", "|b1"}) {
    seeds.Add("npy", Npy(type, "(2, 16)", type[0] == '>') + data);
  }
  seeds.Add("npy", Zip({{"a.npy", Npy("<f4", "()") + data, true}, {"b.npy", Npy("|u1", "(0,)")}}));
  const std::string view = PickledView("K\2K\x20\x86", "K\1K\2\x86");
  for (const std::string& pickle :
       {"\x80\2ccollections\nOrderedDict\nq\1)R(\x8C\1a" + view + "q\2K\7]h\2au}b.",
        "\x80\4ctorch._utils\n_rebuild_parameter\n" + view + "\x94\x88N\x87R.",
        "ctorch._tensor\n_rebuild_from_type_v2\n(" + view.substr(0, view.find('(')) +
            "ctorch\nTensor\n" + view.substr(view.find('('), view.size() - view.find('(') - 1) +
            "}tR."}) {
    seeds.Add("pt", pickle);
    seeds.Add("pt", Zip({{"x/data.pkl", pickle, true}, {"x/data/0", data, true}}));
  }
  const std::string entries =
      Sized("general.alignment") + Packed(4, 1) + Sized("f") + Packed(6, 1.5F) + Sized("list") +
      Packed(9, 9, uint64_t{2}, 8, uint64_t{1}) + Sized("text") + Packed(0, uint64_t{1}, 'x');
  seeds.Add("gguf", Gguf(2, 3) + entries + GgufTensor("a.weight", {32, 2}, 8, 0) +
                        GgufTensor("b", {256}, 12, 96) + data);
  seeds.Add("config",
            "\xEF\xBB\xBF{\"weight_map\": {\"a\": \"a\",\r\n\"b\": \"./b\"}, \"x\": [NaN]}");
  seeds.Add("config", R"({"quantization": {"kv_cache_quant_algo": "FP8"}, "model_type": "x"})");
}

void AddCase(Seeds& seeds, const Metadata& settings, int64_t batch = 1, bool dual = false) {
  Accepts([&] {
    const Case input = Generate({batch, 16, 32, 128, "gaussian", 0, dual, Settings(settings)});
    std::string text;
    for (const auto& [key, value] : settings) text += fmt::format("{}={}\n", key, value);
    std::string groups = text;
    for (const auto& [name, tensor] : input.tensors) {
      const std::string line =
          fmt::format("{} {} {}\n", name, Info(tensor.dtype).name, fmt::join(tensor.shape, "x"));
      text += line;
      groups += fmt::format("0.{0}1.{0}", line);
    }
    seeds.Add("settings", text + "alpha F32\nbias F16 32\nout BF16 16x32\n");
    seeds.Add("settings", settings.size() == 1 ? text : groups + "alpha F32 2\n");
  });
}

void AddCases(Seeds& seeds) {
  for (const BlockFormat& format : kBlockFormats) {
    AddCase(seeds, {{"a_format", std::string(format.name)}});
  }
  for (const Layout& layout : Layouts()) {
    const char* key = layout.use == LayoutUse::kData ? "b_layout" : "sfb_layout";
    AddCase(seeds, {{key, std::string(layout.name)}});
  }
  for (const Unit& unit : Units()) {
    AddCase(seeds, {{"unit", std::string(unit.name)}, {"k_slice", "64"}, {"k_ways", "2"}});
  }
  for (const Preset& preset : Presets()) {
    const Settings like = Settings().Set(key::kLike, &preset);
    Metadata settings = SpelledOut(like).values();
    settings["like"] = preset.name;
    AddCase(seeds, settings, 1, preset.Takes("b1"));
  }
  AddCase(seeds, {{"a_recipe", "nv_modelopt"}, {"a_amax", "2.5"}});
  AddCase(seeds, {{"operand_dtype", "bf16"}, {"alpha_in", "operands"}, {"a_multiplier", "0.5"}});
  AddCase(seeds, {{"sum_dtype", "tf32"}, {"allowed_steps", "partial_dtype,total_dtype"}});
  AddCase(seeds, {{"Batch-Axis", "LAST"}}, 2);
  AddCase(seeds, {{"activation", "swiglu_oai"}}, 1, true);
}

// Each body stands in a kernel that has every kind of directive around it.
void AddPtx(Seeds& seeds) {
  for (const char* body :
       {"ld.param.u64 %d0, [p+8]; @!%p0 st.global.v2.b32 [%d0+-4], {%r0, 0x1FU}; ret;",
        "mul.f32 %r0, %r1, 0f3F800001; neg.f32 %r2, %r0; mov.b32 %r3, %r2; sub.f32 %r4, %r3, 1.5;",
        "div.full.f32 %r0, %r1, %r2; mul.f32 %r3, %r0, 0.5; div.approx.f32 %r4, %r3, -0d40;",
        "{ .reg .pred q; wait: setp.lt.and.s32 q|%p1, %r0, 017, !%p0; @q bra.uni wait; }",
        "list: .branchtargets a, b; brx.idx %r0, list; a: b: .pragma \"nounroll\";\n",
        ".local .align 8 .b8 stack[4][16]; /* x */ cp.async.bulk.tensor.2d [s], [%d0, {%r0, 0b1}];",
        ".loc 1 2 3\n.loc 2 4 5, function_name $L, inlined_at 1 2 3\n// begin inline asm\nexit;",
        "{ .param .b64 x; st.param.b64 [x], %d0; call.uni __assertfail, (x); }",
        "{ .param .b32 x; .param .b32 y; @%p0 call (y), f, (x); ld.param.b32 %r0, [y]; }",
        "{ .reg .b128 w; ld.shared.b128 w, [s]; mov.b128 {%d0, %d0}, w; }",
        "wmma.mma.sync.row.col.m16n16k16.f16.f16 {%r0, %r1}, {%r2}, {%r3}, {%r0, %r1};"}) {
    seeds.Add("ptx", fmt::format(R"(.version 8.7
.target sm_90a
.extern .func __assertfail(.param .b64 x) .noreturn;
.global .align 4 .u32 table[2] = {{1, -2}};
.global .attribute(.managed) .u64 pointers[2] = {{generic(table)+4, 0xFF00(table)}};
.extern .shared .b8 s[];
.func (.param .b32 r) f(.param .b32 a) {{ .local .b8 own[4]; st.param.b32 [r], 1; ret; }}
.visible .entry k(.param .u64 .ptr .align 1 p, .param .b8 map[128]) .reqnctapercluster 2, 1 {{
.reg .pred %p<2>; .reg .b32 %r<5>; .reg .b64 %d0;
{}
}}
.file 1 "k.py"
.section .debug_info {{ .b8 1 }}
)",
                                 body));
  }
  seeds.AddWords("ptx", {"mul.f32 ", "add.f32 ", "sub.f16x2 ", "neg.bf16x2 ", "div.full.f32 ",
                         ".rn", ".ftz", "%r1, ", "0f40000000", "16777216", "18446744073709551615",
                         ".const", ".func", "call (x), ", "$L__tmp:", "// end inline asm\n"});
}

void AddDictionaries(Seeds& seeds) {
  std::vector<std::string> names = {
      "_scale",        "_scale_2",     "_amax",          "_global_scale", ".weight",
      ".scale",        ".input_scale", ".weight_packed", "_blocks",       "_scales",
      "fpemu.layout.", "fpemu.shape.", "fpemu.recipe.",  "k_proj",        ".pre_quant_scale"};
  const std::vector<std::string> numbers = {
      "2147483648", "4294967296", "576460752303423488", "9223372036854775807", "1e38", "1e-45"};
  for (const char* fuzzer : {"safetensors", "pt", "settings"}) {
    for (const auto& words : {NamesOf(Recipes()), NamesOf(Layouts()), NamesOf(DTypes()), numbers}) {
      seeds.AddWords(fuzzer, words);
    }
  }
  for (const char* fuzzer : {"safetensors", "npy", "pt", "gguf"}) seeds.AddWords(fuzzer, names);
  seeds.AddWords("safetensors", {"__metadata__", "null", "F6_E2M3", "\\u0000", "[]", "[0,", ",0]",
                                 R"("z":{"dtype":"F32","shape":[0,64],"data_offsets":[0,0]},)"});
  seeds.AddWords("npy", numbers);
  seeds.AddWords("npy", {"PK\1\2", "PK\3\4", "PK\5\6", "PK\6\6", "PK\6\7", "True", "(0, ", ", 0)"});
  seeds.AddWords("pt", {"ccollections\ndefaultdict\n", "ctorch\nSize\n", "ctorch\nHalfStorage\n",
                        "ctorch\nuint8\n", "ctorch\nbfloat16\n", "ctorch\nfloat8_e4m3fn\n"});
  seeds.AddWords("gguf", {Sized("split.count"), Packed(39), Packed(40), Packed(int64_t{1} << 58)});
  seeds.AddWords("config", {"NaN", "-Infinity", "\\u0000", "../", "null", "1e999", "\\\"",
                            "\"kv_cache_scheme\":{\"num_bits\":8}", "\"quantization_config\":"});
  for (const Setting& setting : SettingTable()) {
    seeds.AddWords("settings", {fmt::format("\n{}=", setting.name)});
  }
  for (const auto& words : {NamesOf(Units()), NamesOf(Presets()), NamesOf(kBlockFormats)}) {
    seeds.AddWords("settings", words);
  }
  seeds.AddWords("settings", {"\nacc F32 16x32\n", "\nalpha1 F32 1\n", "\nacc_dtype=f16\n",
                              "\nk_width=16\n", "\nk_residue=32\n", "\nn=3\n", "none", "torch."});
}

}  // namespace
}  // namespace fpemu::fuzz

int main(int argc, char** argv) try {
  if (argc != 2) fpemu::Fail("usage: fuzz_seeds FOLDER");
  fpemu::fuzz::Seeds seeds(argv[1]);
  fpemu::fuzz::AddCheckpoints(seeds);
  fpemu::fuzz::AddForeignFiles(seeds);
  fpemu::fuzz::AddCases(seeds);
  fpemu::fuzz::AddPtx(seeds);
  fpemu::fuzz::AddDictionaries(seeds);
} catch (const std::exception& error) {
  std::fprintf(stderr, "fuzz_seeds: %s\n", error.what());
  return 2;
}
