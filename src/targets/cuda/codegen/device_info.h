#pragma once

#include <cstdint>
#include <string>

namespace kiln::cuda {

/// All that a block can have on sm_90a.
constexpr int kHopperSharedBytes = 227 << 10;

/// All that planning knows of a GPU.
struct DeviceInfo {
  std::string name;
  int capability = 90;  ///< 90 for sm_90.
  int processors = 132;
  int64_t memory_bytes = 0;
  double bytes_per_second = 0;  ///< The memory's ceiling.
  double clock_hertz = 0;
  int number = 0;  ///< Among the visible GPUs.
  bool has_cudnn = false;

  bool has_wgmma() const { return capability == 90; }
  bool can_overlap_launches() const { return capability >= 90; }
  std::string architecture() const {
    return "sm_" + std::to_string(capability) + (has_wgmma() ? "a" : "");
  }
};

}  // namespace kiln::cuda
