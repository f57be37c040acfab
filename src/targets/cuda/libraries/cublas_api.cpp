#include "targets/cuda/libraries/cublas_api.h"

namespace kiln::cuda::cublas {

const CublasApi& api() {
  static const CublasApi instance;
  return instance;
}

bool is_installed() {
  static const bool is_found = can_load([] { api(); });
  return is_found;
}

}  // namespace kiln::cuda::cublas
