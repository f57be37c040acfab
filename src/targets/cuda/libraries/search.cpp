#include "targets/cuda/libraries/search.h"

#include <cstdlib>

#include "support/error.h"

namespace kiln::cuda {

SharedLibrary open_toolkit_library(const std::string& name, std::string_view remedy) {
  std::vector<std::string> folders;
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
    fail("{}; {}", error.what(), remedy);
  }
}

}  // namespace kiln::cuda
