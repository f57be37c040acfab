#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace kiln::cuda {

/// What an architecture can do. Kernel families ask for these, and never for a compute capability.
/// Every one has ldmatrix, and mma.sync in float16 and int8.
struct Features {
  bool mma_sync = false;  ///< In bfloat16 and TF32 too, and with cp.async and mbarriers.
  bool fp8 = false;       ///< In the tensor cores.
  bool wgmma = false;
  bool tcgen05 = false;  ///< Only the libraries use these tensor core instructions.
  bool tma = false;      ///< With mbarriers that count bytes.
  bool clusters = false;
  bool dependent_launch = false;  ///< Programmatic dependent launch (PDL).
  int shared_bytes = 0;           ///< The most that one CTA can have.
  /// Of one SM's tensor cores, in 16 bits. Zero where that varies between the architecture's cards.
  int flops_per_clock = 0;
  /// From sm_100, ptxas uses more registers for the same code. A kernel that only just fits its
  /// launch bounds on older cards then spills, so it must ask for fewer blocks per SM.
  bool spills_sooner = false;
};

/// What estimates of time are made from. Times are in nanoseconds, and rates are per nanosecond.
struct Costs {
  int launch;  ///< What one more small kernel adds to a CUDA graph.
  int dram_latency;
  int dram_bytes, l2_bytes;
  int library_launch;
  int library_operand_bytes;  ///< The bytes of A that a library multiplies by one column of B.
  /// Whether the libraries are so much faster than the mma.sync GEMM that no fusion makes up for
  /// it.
  bool favours_libraries = false;
};

/// The flops in a nanosecond of one large float16 GEMM, as they were measured on a card.
struct Calibration {
  int mma_gemm = 0, library = 0;
};

/// Whether a library is installed. Finding out loads it, so that waits until a plan could use it.
class Installed {
 public:
  Installed(bool is_known_to_be) : is_known_to_be_(is_known_to_be) {}
  explicit Installed(bool (*find_out)()) : find_out_(find_out) {}

  operator bool() const { return find_out_ ? find_out_() : is_known_to_be_; }

 private:
  bool is_known_to_be_ = false;
  bool (*find_out_)() = nullptr;
};

/// All that planning knows of a GPU.
struct DeviceInfo {
  std::string name;
  int capability = 90;  ///< That which plans are made for: 90 for sm_90.
  int sms = 132;
  int l2_capacity = 50 << 20;  ///< In bytes.
  int64_t memory_bytes = 0;
  double bytes_per_second = 0;  ///< The memory's ceiling.
  double clock_hertz = 0;
  int number = 0;  ///< Among the visible GPUs.
  Installed has_cudnn = false;
  Installed has_cublas = true;
  /// Whether a calibration would tell of this architecture. It would not on a card that stands in.
  bool can_calibrate = false;
  std::optional<Calibration> calibration = {};

  /// An architecture that is not in the table has those of the last one before it, without wgmma.
  Features features() const;
  Costs costs() const;
  /// What NVRTC compiles for, such as "sm_90a".
  std::string architecture() const;
};

/// A common card of an architecture, to plan for where there is none.
DeviceInfo typical_card(int capability);

/// The capability that GRAPHKILN_GPU_ARCH names, if it is set. Throws InputError if that is
/// unknown, or has a feature that the `present` one lacks.
std::optional<int> requested_capability(std::optional<int> present = {});

}  // namespace kiln::cuda
