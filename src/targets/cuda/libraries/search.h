#pragma once

#include "support/shared_library.h"

namespace kiln::cuda {

/// Names the folders of NVIDIA's wheels, before any library is opened.
void set_wheel_folders(const std::vector<std::string>& folders);

/// Opens one of the CUDA toolkit's libraries. It tries the wheels, the loader's own search,
/// CUDA_HOME, CUDA_PATH, /usr/local/cuda, and the folder named when building. The error
/// names the `extra` of the Python package that brings the library.
SharedLibrary open_toolkit_library(const std::string& name, std::string_view extra = "cuda");

/// Whether `load` returns, rather than throw SystemError.
bool can_load(void (*load)());

}  // namespace kiln::cuda
