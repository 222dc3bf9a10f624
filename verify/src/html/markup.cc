#include "html/markup.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "fpemu/verify/html.h"
#include "text.h"

namespace fpemu {
namespace {

// With U+FFFD for bytes that are not UTF-8.
std::string ValidUtf8(const std::string& text) {
  using nlohmann::json;
  return json::parse(json(text).dump(-1, ' ', false, json::error_handler_t::replace));
}

std::string ShellWord(const std::string& word) {
  constexpr std::string_view kSafe =
      "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-+=.,:/@%";
  if (!word.empty() && word[0] != '=' && word.find_first_not_of(kSafe) == std::string::npos)
    return word;
  // A page cannot show control characters or stray bytes, so such a word is spelled in hex.
  const bool legible = ValidUtf8(Printable(word)) == word;
  std::string quoted = legible ? "'" : "$'";
  for (const char c : word) {
    if (legible || kSafe.find(c) != std::string::npos) {
      quoted += c == '\'' ? "'\\''" : std::string(1, c);
    } else {
      quoted += fmt::format("\\x{:02x}", static_cast<unsigned char>(c));
    }
  }
  return quoted + "'";
}

constexpr const char* kStyle = R"(
.fpemu{--tone:#334155;--wash:#f1f5f9;box-sizing:border-box;max-width:1080px;margin:0 auto;
padding:24px 28px;background:#fff;color:#0f172a;text-align:left;overflow-wrap:anywhere;
font:14px/1.5 Inter,system-ui,-apple-system,"Segoe UI",Helvetica,Arial,sans-serif}
.fpemu .bit-exact,.fpemu .fix{--tone:#15803d;--wash:#f0fdf4}
.fpemu .rounding{--tone:#1d4ed8;--wash:#eff6ff}
.fpemu .lossy,.fpemu .suspect,.fpemu .warning{--tone:#b45309;--wash:#fffbeb}
.fpemu .wrong,.fpemu .cause{--tone:#b91c1c;--wash:#fef2f2}
.fpemu h1{margin:6px 0 4px;font-size:21px;line-height:1.5;font-weight:600;color:inherit}
.fpemu h2{margin:26px 0 2px;font-size:16px;font-weight:600;color:inherit}
.fpemu p{margin:0 0 4px}
.fpemu .note{margin:0 0 10px;color:#566275;font-size:13px}
.fpemu .badge{margin-right:10px;padding:3px 12px;border-radius:6px;background:var(--tone);color:#fff}
.fpemu .callout{margin:10px 0;padding:10px 16px 8px;border-left:4px solid var(--tone);
border-radius:0 6px 6px 0;background:var(--wash)}
.fpemu .label{color:var(--tone);font-weight:600}
.fpemu .figures{display:flex;flex-wrap:wrap;gap:10px;margin:14px 0 10px}
.fpemu .figures div{flex:1 1 140px;padding:8px 14px;border:1px solid #e2e8f0;border-radius:6px;
color:#566275;font-size:12px}
.fpemu .figures b{display:block;color:#0f172a;font-size:18px;font-weight:600}
.fpemu .pair{display:flex;flex-wrap:wrap;column-gap:32px}
.fpemu .pair>section{flex:1 1 420px;min-width:0}
.fpemu .scroll{overflow-x:auto}
.fpemu table{width:100%;margin:0;border-collapse:collapse;table-layout:auto;font-size:13px;
color:inherit;font-variant-numeric:tabular-nums}
.fpemu tr{background:#fff}
.fpemu th,.fpemu td{padding:4px 14px 4px 0;border-bottom:1px solid #e2e8f0;text-align:left}
.fpemu th{color:#566275;font-weight:500;overflow-wrap:normal}
.fpemu td:first-child{min-width:9em}
.fpemu .number{text-align:right}
.fpemu td.number{white-space:nowrap}
.fpemu code,.fpemu pre{background:none;color:inherit;
font:12.5px/1.5 ui-monospace,Menlo,Consolas,"DejaVu Sans Mono",monospace}
.fpemu pre{margin:8px 0 0;padding:10px 14px;border-radius:6px;background:#f1f5f9;
white-space:pre-wrap;user-select:all}
.fpemu summary{margin-top:6px;color:#566275;cursor:pointer}
.fpemu svg{display:block;max-width:none}
.fpemu svg.chart{width:100%;height:auto}
.fpemu svg text{fill:#566275;font-size:11px}
.fpemu .legend{display:flex;flex-wrap:wrap;gap:2px 16px;margin-top:4px;color:#566275;font-size:12px}
.fpemu .legend i{display:inline-block;width:11px;height:11px;margin-right:6px;border-radius:2px;
box-shadow:inset 0 0 0 1px #0002;vertical-align:-1px}
.fpemu .bar{height:10px;min-width:1px;border-radius:2px;background:#2563eb}
)";

}  // namespace

std::string ShellCommand(const std::vector<std::string>& words) {
  std::string line;
  for (const std::string& word : words)
    line.append(line.empty() ? "" : " ").append(ShellWord(word));
  return line;
}

namespace html {

Markup::Markup(std::string_view text) {
  for (const char c : ValidUtf8(Printable(std::string(text)))) {
    const bool special = std::string_view("&<>\"'").find(c) != std::string_view::npos;
    html_ += special ? fmt::format("&#{};", static_cast<int>(c)) : std::string(1, c);
  }
}

Markup Markup::Trusted(std::string html) {
  Markup markup;
  markup.html_ = std::move(html);
  return markup;
}

Markup Table(const std::vector<Column>& columns, const std::vector<Row>& rows) {
  Markup head;
  for (const Column& column : columns)
    head += Format(column.numeric ? "<th class=number>{}</th>" : "<th>{}</th>", column.heading);
  Markup body;
  for (const Row& row : rows) {
    Markup cells;
    for (size_t i = 0; i < row.size(); ++i)
      cells += Format(columns[i].numeric ? "<td class=number>{}</td>" : "<td>{}</td>", row[i]);
    body += Format("<tr>{}</tr>\n", cells);
  }
  return Format(
      "<div class=scroll><table><thead><tr>{}</tr></thead><tbody>\n{}</tbody></table></div>", head,
      body);
}

Markup Figure(std::string_view value, std::string_view label) {
  return Format("<div><b>{}</b>{}</div>", value, label);
}

Markup Section(std::string_view title, std::string_view note, const Markup& content) {
  return Format("<section><h2>{}</h2><p class=note>{}</p>{}</section>\n", title, note, content);
}

Markup Callout(std::string_view kind, std::string_view label, const Markup& content) {
  return Format("<div class=\"callout {}\"><p class=label>{}</p>{}</div>\n", kind, label, content);
}

Markup CommandSection(std::string_view command) {
  if (command.empty()) return {};
  return Format("<section><h2>To reproduce</h2><pre>{}</pre></section>\n", command);
}

Markup Fragment(const Markup& body) {
  // The other two classes keep Jupyter from reading a name with dollar signs as a formula.
  return Format("<div class=\"fpemu tex2jax_ignore mathjax_ignore\"><style>{}</style>\n{}</div>\n",
                Markup::Trusted(kStyle), body);
}

std::string Page(std::string_view title, const Markup& body) {
  return Format(R"(<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{}</title></head>
<body style="margin:0;background:#fff">{}</body></html>
)",
                title, Fragment(body))
      .str();
}

}  // namespace html
}  // namespace fpemu
