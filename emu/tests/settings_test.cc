#include "fpemu/emu/settings.h"

#include <algorithm>

#include "fpemu/emu/like.h"
#include "fpemu/emu/unit.h"
#include "fpemu/formats/layout.h"
#include "fpemu/formats/names.h"
#include "fpemu/formats/recipe.h"
#include "testing.h"

namespace fpemu {
namespace {

using testing::ErrorOf;

std::string Shouted(std::string_view name) {
  std::string text = " ";
  for (const char c : name) text += c == '_' ? '-' : static_cast<char>(std::toupper(c));
  return text + "\r\n";
}

TEST_CASE("every setting and value means the same in capitals, with dashes and between blanks") {
  std::vector<std::string> values = {
      "32",         "1.5",        "1e-3",        "none",     "silu_clamped",        "last",
      "zero",       "swiglu_oai", "fma",         "epilogue", "torch.float8_e4m3fn", "moe",
      "1x128",      "stochastic", "up_first_64", "a_first",  "intermediate",        "slots_fma",
      "root_first", "4",          "halves"};
  for (const auto& names : {NamesOf(Units()), NamesOf(Layouts()), NamesOf(Recipes()),
                            NamesOf(Presets()), NamesOf(kBlockFormats)}) {
    values.insert(values.end(), names.begin(), names.end());
  }
  for (const Unit& unit : Units())
    values.insert(values.end(), unit.aliases.begin(), unit.aliases.end());
  for (const Setting& setting : SettingTable()) {
    int taken = 0;
    for (const std::string& value : values) {
      Settings plain;
      if (!ErrorOf([&] { plain.Set(setting.name, value); }).empty()) continue;
      INFO(setting.name, "=", value);
      ++taken;
      CHECK((Settings().Set(Shouted(setting.name), Shouted(value)).values() == plain.values()));
      CHECK((Settings::FromMetadata({{Shouted(setting.name), Shouted(value)}}).values() ==
             plain.values()));
    }
    CHECK_MESSAGE(taken > 0, setting.name);
  }
}

TEST_CASE("typed values have the spelling that users type") {
  Settings typed;
  typed.Set(key::kUnit, &FindUnit("h100"))
      .Set(key::kKSlice, 0)
      .Set(key::kAlphaIn, AlphaIn::kSlices);
  typed.Set(key::kOutDtype, kBf16).Set(key::kBFormat, kNvfp4).Set(key::kAAmax, 0.1F);
  const Metadata text = {{"unit", "hopper"},    {"k_slice", "none"},   {"alpha_in", "slices"},
                         {"out_dtype", "bf16"}, {"b_format", "nvfp4"}, {"a_amax", "0.1"}};
  CHECK((typed.values() == text));
  const Settings read(text);
  CHECK(read.Get(key::kKSlice) == 0);
  CHECK(read.Get(key::kAlphaIn) == AlphaIn::kSlices);
  CHECK(read.Get(key::kAAmax) == 0.1F);
  CHECK(read.Get(key::kARecipe) == nullptr);
  CHECK_CONTAINS(ErrorOf([&] { typed.Set(key::kAccDtype, kBf16); }), "acc_dtype");
}

TEST_CASE("a misspelt name is refused, except among a file's metadata") {
  const Metadata misspelt = {{"k_slise", "64"}};
  CHECK_CONTAINS(ErrorOf([&] { return Settings(misspelt); }), "k_slice");
  CHECK(Settings::FromMetadata(misspelt).values().empty());
}

TEST_CASE("a setting that could mean two things is refused") {
  for (const char* number : {"1 5", "1,5"}) {
    CHECK_CONTAINS(ErrorOf([&] { Settings().Set("a_amax", number); }), "not a positive number");
  }
  CHECK(Settings::FromMetadata({{"Unit", "H100"}, {"unit", "hopper"}}).Get(key::kUnit)->name ==
        "hopper");
  CHECK_CONTAINS(ErrorOf([] {
                   Settings::FromMetadata({{"Unit", "ada"}, {"unit", "hopper"}});
                 }),
                 "twice");
}

}  // namespace
}  // namespace fpemu
