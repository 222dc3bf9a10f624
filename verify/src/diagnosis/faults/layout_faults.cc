// scale-layout and data-layout: the mistakes with layouts that libraries invite. Unlike the search
// for any rule (recovery/), these need no finite output, and so also serve pairs and audits.
#include <algorithm>
#include <set>

#include "diagnosis/recovery/lookup.h"

namespace fpemu::diagnosis {
namespace {

constexpr double kCommonBits = 6;  // of the rules that audits try

// Equal for two rules that fetch the same items.
std::vector<int64_t> Signature(const rules::Site& site,
                               const std::function<int64_t(const rules::Index&)>& address_of) {
  std::vector<int64_t> addresses;
  const rules::Index last = site.Item(site.items() - 1);
  for (const rules::Dim dim : rules::kDims) {
    rules::Index item = {};
    for (item[dim] = 1; item[dim] <= last[dim]; item[dim] *= 2)
      addresses.push_back(address_of(item));
  }
  addresses.push_back(address_of(last));
  return addresses;
}

// The usual slips of one lookup that change something, each once.
Faults UsualFaults(const Model& model, const Lookup& lookup) {
  const rules::Site& site = *lookup.site;
  std::set seen = {Signature(site, [&](const rules::Index& item) { return site.Address(item); })};
  const bool one_branch = lookup.target.title.size() == 2;
  Faults faults;
  for (const rules::Rule& rule : rules::UsualSlips(site)) {
    if (rule.kind == rules::Rule::Kind::kOffset || (one_branch && rule.bits > kCommonBits) ||
        !seen.insert(Signature(site, [&](const rules::Index& item) { return rule.Address(item); }))
             .second) {
      continue;
    }
    Fault& fault = faults.emplace_back(RuleFault(model, lookup, rule));
    fault.common = lookup.target.title.size() == 1 && rule.bits <= kCommonBits;
  }
  return faults;
}

// The same named layout for both operands, where their sizes give them different strides.
void AddForBoth(const Faults& of_a, const Faults& of_b, Faults& faults) {
  for (const Fault& a : of_a) {
    const auto b = std::ranges::find(of_b, a.causes[0].text.substr(1),
                                     [](const Fault& x) { return x.causes[0].text.substr(1); });
    if (b != of_b.end() && a.causes[0].text.starts_with("A's")) faults.push_back(Together(a, *b));
  }
}

// A library shuffles data and scales in one step, so a kernel expects both or neither.
void AddSuites(const Faults& data, const Faults& scales, Faults& faults) {
  constexpr std::pair<std::string_view, std::string_view> kSuites[] = {
      {"transposed", "transposed"},
      {"trtllm_data_32", "trtllm_scale_32"},
      {"trtllm_data_16", "trtllm_scale_16"},
      {"aiter_data_16x16", "aiter_scale"},
      {"a16w4_data_gate_up", "a16w4_scale_gate_up"}};
  const auto reading = [](const Faults& all, std::string_view layout) {
    return std::ranges::find_if(all, [&](const Fault& fault) {
      return !fault.redescription.empty() && fault.redescription.begin()->second == layout;
    });
  };
  for (const auto& [data_layout, scale_layout] : kSuites) {
    const auto x = reading(data, data_layout);
    const auto y = reading(scales, scale_layout);
    if (x == data.end() || y == scales.end()) continue;
    // It goes before the shuffle of whole rows that it amounts to, since settings describe it.
    faults.push_back(Together(*x, *y));
    faults.back().bits = Fault().bits;
  }
}

}  // namespace

void AddLayoutFaults(const Model& model, Faults& faults) {
  std::map<std::pair<Lookup::Part, std::string>, Faults> each;
  for (const Lookup::Part part : {Lookup::Part::kScales, Lookup::Part::kData}) {
    for (const Target& target : Targets(model)) {
      Faults& own = each[{part, target.title}];
      if (const std::optional<Lookup> lookup = LookupOf(model, part, target))
        own = UsualFaults(model, *lookup);
      if (target.title == "A and B") {
        std::erase_if(own, [](const Fault& fault) { return !fault.redescription.empty(); });
        AddForBoth(each[{part, "A"}], each[{part, "B"}], own);
      }
      faults.insert(faults.end(), own.begin(), own.end());
    }
  }
  for (const char* title : {"B", "A"})
    AddSuites(each[{Lookup::Part::kData, title}], each[{Lookup::Part::kScales, title}], faults);
}

}  // namespace fpemu::diagnosis
