// The names of cards.
#include "fpemu/emu/unit.h"

#include <set>
#include <utility>

#include "testing.h"

namespace fpemu {
namespace {

TEST_CASE("cards go by their usual names") {
  const std::pair<const char*, std::string_view> kCards[] = {
      {"gb300", "b300"},  {"sm103", "b300"},         {"sm_103a", "b300"},      {"sm121", "sm120"},
      {"GB10", "sm120"},  {"RTX PRO 6000", "sm120"}, {"sm_100a", "blackwell"}, {"sm_120f", "sm120"},
      {"h20", "hopper"},  {"H800", "hopper"},        {"sm_90a", "hopper"},     {"gfx1201", "rdna4"},
      {"A10G", "ampere"}, {"RTX 6000 Ada", "ada"}};
  for (const auto& card : kCards) CHECK(FindUnit(card.first).name == card.second);
}

TEST_CASE("no name means two units, and every sibling is a unit") {
  std::set<std::string_view> names;
  for (const Unit& unit : Units()) {
    CHECK(names.insert(unit.name).second);
    for (const std::string_view alias : unit.aliases) CHECK(names.insert(alias).second);
    if (!unit.sibling.empty()) CHECK(unit.Admits(FindUnit(unit.sibling)));
  }
  CHECK(FindUnit("gb300").Admits(FindUnit("b200")));
  CHECK_FALSE(FindUnit("b200").Admits(FindUnit("gb300")));
}

TEST_CASE("a card that nothing backs gets no neighbour's unit") {
  CHECK(UnitOfCapability(90) == &FindUnit("hopper"));
  CHECK(UnitOfCapability(103) == &FindUnit("b300"));
  CHECK(UnitOfCapability(120) == &FindUnit("sm120"));
  for (const int capability : {0, 61, 87, 101, 107, 110, 122, 130})
    CHECK(UnitOfCapability(capability) == nullptr);
  for (const char* card : {"mi355x", "sm_107a", "sm110"}) {
    CHECK_CONTAINS(testing::ErrorOf([&] { FindUnit(card); }), "nobody has published");
  }
}

}  // namespace
}  // namespace fpemu
