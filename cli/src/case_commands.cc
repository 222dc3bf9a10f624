#include "command.h"

namespace fpemu::cli {

std::vector<Command> CaseCommands() { return {}; }

}  // namespace fpemu::cli
