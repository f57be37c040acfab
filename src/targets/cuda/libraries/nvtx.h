#pragma once

#include <memory>
#include <string>

namespace kiln::cuda {

/// Names this thread's time for Nsight until the result is dropped. Idle unless a tool listens.
std::shared_ptr<void> open_nvtx_range(const std::string& name);

}  // namespace kiln::cuda
