#pragma once

#include <string>

namespace kiln::cuda {

/// Names a stretch of this thread's time for Nsight. It does nothing unless a tool listens.
class NvtxRange {
 public:
  explicit NvtxRange(const std::string& name);
  ~NvtxRange();
  NvtxRange(const NvtxRange&) = delete;
  NvtxRange& operator=(const NvtxRange&) = delete;
};

}  // namespace kiln::cuda
