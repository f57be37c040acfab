#include "targets/cuda/libraries/driver_api.h"

#include "support/error.h"

namespace kiln::cuda::driver {

int version() {
  int number = 0;
  try {
    SharedLibrary("libcuda.so.1").function<Result(int*)>("cuDriverGetVersion")(&number);
  } catch (const SystemError& error) {
    fail("no NVIDIA driver was found ({})", error.what());
  }
  return number;
}

const Api& api() {
  static const Api instance;
  return instance;
}

void check(Result result, std::string_view action) {
  if (result == 0) return;
  const char *name = nullptr, *meaning = nullptr;
  api().cuGetErrorName(result, &name);
  api().cuGetErrorString(result, &meaning);
  // The driver answers every later call with these: bad memory, and a kernel's faults.
  const bool is_fatal = result == 214 || result == 700 || result == 702 || result == 710 ||
                        (result >= 714 && result <= 719);
  fail("cannot {}: {} ({}){}", action, meaning ? meaning : "unknown error",
       name ? name : std::to_string(result),
       is_fatal ? "; this process cannot use the GPU again, and must be restarted" : "");
}

}  // namespace kiln::cuda::driver
