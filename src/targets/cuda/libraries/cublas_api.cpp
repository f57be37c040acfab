#include "targets/cuda/libraries/cublas_api.h"

namespace kiln::cuda::cublas {

const Api& api() {
  static const Api instance;
  return instance;
}

}  // namespace kiln::cuda::cublas
