// PTX text, through the simulator's parser and its rewriting of arithmetic.
#include <stdexcept>

#include "harness.h"
#include "ptx/outline.h"

namespace fpemu::fuzz {
namespace {

void Try(std::string_view input) {
  sim::Function kernel = sim::Parse(sim::Outline(input), "k");
  sim::Lower(kernel, true);
  // The simulator relies on both of these.
  if (kernel.statements.back().opcode != "exit")
    throw std::logic_error("a warp could run past the last instruction");
  for (const sim::Statement& statement : kernel.statements) {
    for (const sim::Location& at : {statement.at, statement.called_at}) {
      if (at.line != 0 && !kernel.files.contains(at.file))
        throw std::logic_error("an instruction has a line in no file");
    }
  }
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  return Run(data, size, Try);
}

}  // namespace fpemu::fuzz
