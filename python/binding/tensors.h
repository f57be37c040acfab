#pragma once

#include <nanobind/nanobind.h>

#include "model/tensor.h"

namespace kiln::python {

namespace nb = nanobind;

/// Adds the class Tensor, and its ways in and out.
void bind_tensors(nb::module_& module);

/// Keeps `object` alive, and may be dropped without the GIL.
std::shared_ptr<const void> hold(nb::object object);

/// The array that `tensor` is a view of, or else the tensor itself.
nb::object to_python(const Tensor& tensor);

DType dtype_from_name(std::string_view name);

}  // namespace kiln::python
