// What happens when an input file changes while it is being read.
//
// Files are mapped into memory, so that a large checkpoint costs none. A read past the end of a
// mapped file that has since been truncated cannot be turned into an exception. It ends the process
// with a message that names the file, and with the status 2.
#pragma once

namespace fpemu {

// Fails if a mapped file has changed in place, as when a kernel's test writes its dump again. What
// was read from such a file may be a mix of old and new. A program calls this before it succeeds.
void RequireUnchangedInputs();

// From now on files are read into memory, for a process that must outlive any fault of a file.
void StopMappingInputs();

}  // namespace fpemu
