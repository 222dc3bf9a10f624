// The pieces that pages are made of.
#pragma once

#include <fmt/core.h>

#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

namespace fpemu::html {

// Text that is HTML already. Any other string is escaped on its way in.
class Markup {
 public:
  Markup() = default;
  explicit Markup(std::string_view text);
  static Markup Trusted(std::string html);

  Markup& operator+=(const Markup& other) {
    html_ += other.html_;
    return *this;
  }
  const std::string& str() const { return html_; }

 private:
  std::string html_;
};

template <typename T>
auto Escaped(const T& value) {
  if constexpr (std::is_arithmetic_v<T>) {
    return value;
  } else {
    return Markup(value).str();
  }
}

// fmt::format, with every argument escaped unless it is Markup.
template <typename... Args>
Markup Format(const char* pattern, const Args&... args) {
  return Markup::Trusted(fmt::format(fmt::runtime(pattern), Escaped(args)...));
}

struct Column {
  std::string heading;
  bool numeric = false;
};

using Row = std::vector<Markup>;

Markup Table(const std::vector<Column>& columns, const std::vector<Row>& rows);
// One of a few figures side by side.
Markup Figure(std::string_view value, std::string_view label);
Markup Section(std::string_view title, std::string_view note, const Markup& content);
Markup Callout(std::string_view kind, std::string_view label, const Markup& content);
// Nothing if the command is empty.
Markup CommandSection(std::string_view command);

// `body` with the styles that it needs.
Markup Fragment(const Markup& body);
std::string Page(std::string_view title, const Markup& body);

}  // namespace fpemu::html
