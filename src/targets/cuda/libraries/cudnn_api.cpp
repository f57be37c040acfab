#include "targets/cuda/libraries/cudnn_api.h"

#include "support/error.h"

namespace kiln::cuda::cudnn {

const CudnnApi& api() {
  static const CudnnApi instance;
  // The builds for CUDA 12 and 13 have the same file name. The first would load cuBLAS and NVRTC of
  // its own version, which need not be installed.
  constexpr size_t kCuda13 = 13000;
  if (instance.cudnnGetCudartVersion() < kCuda13)
    fail("{} is a build for CUDA 12 or earlier, so it is not used", instance.library.path());
  return instance;
}

bool is_installed() {
  static const bool is_found = can_load([] { api(); });
  return is_found;
}

}  // namespace kiln::cuda::cudnn
