// The program under the limits that a shell can set.
#pragma once

#include <fmt/core.h>
#include <sys/wait.h>

#include <cstdio>
#include <string>

#include "testing.h"

namespace fpemu {

struct Confined {
  struct Result {
    int status;        // minus the signal, if one ended it
    std::string text;  // both streams, through a pipe, which no limit on files touches
  };

  Result operator()(std::string_view limits, std::string_view arguments) const {
    // Each thread's stack and heap count as address space.
    const std::string command =
        fmt::format("cd '{}'; ulimit -c 0\n{}\nOMP_NUM_THREADS=2 exec 2>&1 '{}' {}",
                    folder.path().string(), limits, FPEMU_PROGRAM, arguments);
    FILE* pipe = popen(command.c_str(), "r");
    std::string text;
    for (int c = 0; (c = std::fgetc(pipe)) != EOF;) text += static_cast<char>(c);
    const int status = pclose(pipe);
    return {WIFEXITED(status) ? WEXITSTATUS(status) : -WTERMSIG(status), text};
  }

  testing::ScratchFolder folder;
};

}  // namespace fpemu
