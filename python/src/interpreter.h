// How long work in C++ shares the process with Python: the GIL, Ctrl-C, and the interpreter's exit.
#pragma once

#include <nanobind/nanobind.h>

#include "fpemu/formats/progress.h"

namespace fpemu::python {

namespace nb = nanobind;

// While it lives the GIL is released, and parallel loops stop for a signal such as Ctrl-C.
class Working {
 public:
  Working();
  Working(const Working&) = delete;
  Working& operator=(const Working&) = delete;
  ~Working();
};

using Work = nb::call_guard<Working>;

// Within Working, takes the GIL back for as long as it lives.
class InPython {
 public:
  InPython();
  InPython(const InPython&) = delete;
  InPython& operator=(const InPython&) = delete;
  ~InPython();

  // Unlike nanobind's call, this one is safe if the interpreter exits meanwhile.
  nb::object Call(nb::handle function, const nb::tuple& arguments) const;
};

// Stops a long job for a signal.
Progress Interruptible();

// Has the process, before it exits, stop the work of daemon threads.
void StopWorkAtExit();

}  // namespace fpemu::python
