#pragma once

#include "model/tensor.h"
#include "support/files.h"

namespace kiln {

/// The arrays that numpy.savez() or savez_compressed() wrote. The second needs the system's zlib.
NamedTensors read_npz(const Path& path);

}  // namespace kiln
