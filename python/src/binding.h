// What the parts of the module share. Python's side of them is in fpemu/_core.pyi.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "fpemu/emu/problem.h"
#include "interpreter.h"

namespace fpemu::python {

// With `like` applied.
Case CaseFrom(const TensorMap& tensors, const Metadata& settings);

// Has the libraries word their advice as keyword arguments.
void UsePythonWording();

void BindTensors(nb::module_& module);
void BindCases(nb::module_& module);
void BindCuda(nb::module_& module);
void BindCallables(nb::module_& module);
void BindSimulator(nb::module_& module);

}  // namespace fpemu::python
