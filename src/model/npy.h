#pragma once

#include "model/tensor.h"
#include "support/files.h"

namespace kiln {

/// Reads any version of NumPy's format, in either byte order and either axis order.
Tensor read_npy(const Path& path);
Tensor parse_npy(const Bytes& file);

}  // namespace kiln
