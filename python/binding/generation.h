#pragma once

#include <nanobind/nanobind.h>

namespace kiln::python {

void bind_generation(nanobind::module_& module);

}  // namespace kiln::python
