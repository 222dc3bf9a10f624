// The options --json and --html.
#pragma once

#include <cstdio>

#include "command.h"
#include "fpemu/formats/error.h"
#include "fpemu/formats/files.h"
#include "fpemu/verify/html.h"

namespace fpemu::cli {

// Fails if two options would write one file.
inline void RefuseSameFile(const Arguments& arguments, const char* first, const char* second) {
  const auto resolved = [&](const char* option) {
    return std::filesystem::weakly_canonical(std::filesystem::current_path() /
                                             arguments.All(option).back());
  };
  if (arguments.Has(first) && arguments.Has(second) && resolved(first) == resolved(second)) {
    Fail("--{} and --{} both name {}. Give each its own file.", first, second,
         arguments.All(second).back());
  }
}

class ReportFiles {
 public:
  static Option JsonOption() {
    return {"--json", "FILE", "Also write the report as JSON; - prints it in place of the text"};
  }
  static Option HtmlOption() {
    return {"--html", "FILE", "Also write the report as one HTML page that works offline"};
  }

  // Fails at once if a report would replace one of `inputs`, or the other report.
  ReportFiles(const Arguments& arguments, const std::vector<std::string>& inputs)
      : json_(arguments.Get("json")),
        html_(arguments.Get("html")),
        command_(ShellCommand(arguments.words())) {
    if (json_) RefuseToOverwrite(*json_, inputs);
    if (html_) RefuseToOverwrite(*html_, inputs);
    RefuseSameFile(arguments, "json", "html");
  }

  bool any() const { return json_ || html_; }

  // Prints the report, and writes the files that were asked for.
  template <typename AnyReport>
  void Write(const AnyReport& report) const {
    const std::string printed = json_ == "-"   ? ToJson(report)
                                : html_ == "-" ? ToHtml(report, command_)
                                               : ToText(report);
    std::fputs(printed.c_str(), stdout);
    if (json_ && json_ != "-") WriteTextFile(*json_, ToJson(report));
    if (html_ && html_ != "-") WriteTextFile(*html_, ToHtml(report, command_));
  }

 private:
  std::optional<std::string> json_;
  std::optional<std::string> html_;
  std::string command_;
};

}  // namespace fpemu::cli
