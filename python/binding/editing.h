#pragma once

#include <nanobind/nanobind.h>

namespace kiln::python {

/// Adds the class Editor, which appends operators to a model.
void bind_editing(nanobind::module_& module);

}  // namespace kiln::python
