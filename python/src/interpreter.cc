#include "interpreter.h"

#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <thread>

#include "fpemu/formats/error.h"
#include "fpemu/formats/parallel.h"

namespace fpemu::python {
namespace {

thread_local PyThreadState* released_state = nullptr;
std::atomic<int> threads_at_work = 0;
std::atomic<bool> interpreter_gone = false;

// Once Python is exiting, it ends any other thread that asks for the GIL. It does so by unwinding
// the thread's stack, which aborts the process at the first C++ destructor or catch. So the thread
// sleeps here until the process ends, as Python itself has it do from version 3.14 on. The call is
// one of Python's C functions, which throw nothing else.
template <typename Call>
auto OrSleepForever(const Call& call) {
  try {
    return call();
  } catch (...) {
    for (;;) pause();
  }
}

void CheckSignals() {
  if (interpreter_gone) throw Error("Python has exited");
  // Taking the GIL can mean waiting for another thread, so it is done only now and then.
  using Clock = std::chrono::steady_clock;
  thread_local Clock::time_point next;
  if (Clock::now() < next) return;
  next = Clock::now() + std::chrono::milliseconds(50);
  // Only the main thread handles signals. A daemon thread that asked for the GIL here could be put
  // to sleep while its team of threads works on.
  if (gettid() != getpid()) return;
  const InPython python;
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

void ReleaseGil() {
  SetPoll(CheckSignals);
  ++threads_at_work;
  released_state = PyEval_SaveThread();
}

void TakeGil() {
  SetPoll(nullptr);
  --threads_at_work;
  OrSleepForever([] { PyEval_RestoreThread(released_state); });
}

}  // namespace

Working::Working() { ReleaseGil(); }
Working::~Working() { TakeGil(); }

InPython::InPython() { TakeGil(); }
InPython::~InPython() { ReleaseGil(); }

nb::object InPython::Call(nb::handle function, const nb::tuple& arguments) const {
  PyObject* result =
      OrSleepForever([&] { return PyObject_CallObject(function.ptr(), arguments.ptr()); });
  if (result == nullptr) throw nb::python_error();
  return nb::steal(result);
}

Progress Interruptible() {
  return [](std::string_view /*stage*/, double /*done*/) { CheckSignals(); };
}

// The libraries' tables are destroyed right after this, and must not be in use then.
void StopWorkAtExit() {
  Py_AtExit([] {
    interpreter_gone = true;
    while (threads_at_work > 0) std::this_thread::sleep_for(std::chrono::milliseconds(1));
  });
  pthread_atfork(nullptr, nullptr, [] { threads_at_work = 0; });
}

}  // namespace fpemu::python
