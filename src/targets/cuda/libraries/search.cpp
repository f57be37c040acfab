#include "targets/cuda/libraries/search.h"

#include <cstdlib>

#include "support/error.h"

namespace kiln::cuda {

namespace {

std::vector<std::string> wheel_folders;

}  // namespace

void set_wheel_folders(const std::vector<std::string>& folders) { wheel_folders = folders; }

SharedLibrary open_toolkit_library(const std::string& name, std::string_view extra) {
  // The wheels come first: PyTorch may load their other libraries later, which need these versions.
  std::vector<std::string> folders = wheel_folders;
  folders.emplace_back();
  const std::initializer_list<const char*> roots = {
      std::getenv("CUDA_HOME"), std::getenv("CUDA_PATH"), "/usr/local/cuda", GRAPHKILN_CUDA_ROOT};
  for (const char* root : roots) {
    if (!root || !*root) continue;
    // A toolkit has the first, and NVIDIA's wheels the second.
    for (const char* folder : {"lib64", "lib"})
      folders.push_back(fmt::format("{}/{}", root, folder));
  }
  try {
    return SharedLibrary(name, folders);
  } catch (const SystemError& error) {
    fail("{}; install graphkiln[{}] with pip, or the CUDA 13 toolkit, or set CUDA_HOME",
         error.what(), extra);
  }
}

bool can_load(void (*load)()) {
  try {
    load();
    return true;
  } catch (const SystemError&) {
    return false;
  }
}

}  // namespace kiln::cuda
