#pragma once

#include "targets/cuda/codegen/gpu.h"
#include "targets/cuda/kernels/gemm/mma_gemm_layout.h"
#include "targets/cuda/plan/calls.h"

/// The ways in which the mma.sync GEMM can cut its work, and how long each takes.
namespace kiln::cuda {

/// The terms are those of kernels/gemm/mma_traits.cuh.
struct MmaTiling {
  int block_m, block_n, warps_m, warps_n;
  int ctas_per_sm;
  int k_tile_bytes, stages;  ///< In the table, these are the most that help.
  int flops;                 ///< Of one SM in a nanosecond, in 16 bits.

  /// As `--use matmul=` takes it.
  std::string name() const;
  int threads() const { return 32 * warps_m * warps_n; }
};

std::span<const MmaTiling> all_mma_tilings();

/// Whether some tiling suits an epilogue with these; see MmaProblem.
bool an_mma_tiling_holds(int parts, int64_t block);

/// A GEMM of fixed N and K, with the needs of what is fused into it. The members are those of a
/// GemmProblem.
struct MmaProblem {
  GemmCall call;
  int64_t taps = 1, groups = 1;
  int parts = 1;
  int64_t block = 1;
  int effort = 1;

  shared_layout::MmaGemm layout(const MmaTiling& tiling) const;
  /// Each with a pipeline that fits the device.
  std::vector<MmaTiling> usable_tilings(const Gpu& gpu) const;
  /// Each is the work of one CTA.
  Dim tiles(const MmaTiling& tiling) const;
  /// An estimate, in nanoseconds.
  Dim time(const MmaTiling& tiling, const Gpu& gpu) const;
  /// The best at a small, a middling and a large M.
  std::vector<MmaTiling> shortlist(const Gpu& gpu) const;
};

}  // namespace kiln::cuda
