#pragma once

#include "support/shared_library.h"

namespace kiln::cuda {

/// Opens one of the CUDA toolkit's libraries. After the loader's own search it tries CUDA_HOME,
/// CUDA_PATH, /usr/local/cuda, and the folder named when building. `remedy` ends the error.
SharedLibrary open_toolkit_library(const std::string& name, std::string_view remedy);

}  // namespace kiln::cuda
