#include "targets/cuda/libraries/cublas_api.h"

namespace graphkiln::cuda::cublas {

const Api& api() {
  static const Api instance;
  return instance;
}

}  // namespace graphkiln::cuda::cublas
