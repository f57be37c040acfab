#pragma once

#include <memory>

#include "targets/cuda/libraries/driver_api.h"
#include "targets/cuda/runtime/device.h"

namespace kiln::cuda {

/// Makes a context current for a scope, and leaves the thread as it found it.
class Current {
 public:
  explicit Current(driver::Context context)
      : is_pushed_(driver::api().cuCtxPushCurrent_v2(context) == 0) {}
  ~Current() {
    driver::Context popped = nullptr;
    if (is_pushed_) driver::api().cuCtxPopCurrent_v2(&popped);
  }
  Current(const Current&) = delete;
  Current& operator=(const Current&) = delete;

 private:
  bool is_pushed_;
};

/// Owns one of the driver's objects, and destroys it within its context.
template <class Object>
std::shared_ptr<Object> own(driver::Context context, Object* object,
                            driver::Result (*destroy)(Object*)) {
  return {object, [=](Object* dying) {
            const Current current(context);
            destroy(dying);
          }};
}

struct DriverModule final : Module {
  std::shared_ptr<driver::OpaqueModule> handle;
};

std::unique_ptr<Stream> create_driver_stream(Device& device, driver::Context context);

}  // namespace kiln::cuda
