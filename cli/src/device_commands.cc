#include "command.h"

namespace fpemu::cli {

std::vector<Command> DeviceCommands() { return {}; }

}  // namespace fpemu::cli
