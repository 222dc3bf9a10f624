#include "command.h"

namespace fpemu::cli {

std::vector<Command> FormatCommands() { return {}; }

}  // namespace fpemu::cli
